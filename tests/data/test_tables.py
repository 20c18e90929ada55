import gzip
import hashlib
import io
import re
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

import bvd_torch as bvd
from bvd_torch._utils import limits

HEADER = "length,colour,count,kind"
ROWS = [f"{n * 1.5 + 0.25},{['red', 'dark blue', 'green'][n % 3]},{n % 5},{'ab'[n % 2]}" for n in range(12)]
ROWS[4] = "?,?,4,a"
CLEAN = "\n".join([HEADER, *ROWS]) + "\n"
ARFF = """% a comment
@RELATION 'a table'
@attribute length REAL
@ATTRIBUTE\t'colour' {red, 'dark blue', green}
@attribute count integer
@attribute kind {a,b}

@data
"""


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    path = tmp_path_factory.mktemp("clean") / "t.csv"
    path.write_text(CLEAN)
    return bvd.datasets.table(path, "kind")


def assert_alike(data, clean):
    assert all(torch.equal(getattr(data, name), getattr(clean, name)) for name in ("x", "y", "x_eval", "y_eval"))
    assert data.classes == clean.classes
    assert list(data.columns.values()) == list(clean.columns.values())


def test_what_is_understood_is_said(read):
    assert read(CLEAN).describe().splitlines() == [
        "12 rows: a pool of 8 and 4 points",
        "2 numeric column(s): 'length', 'count'",
        "1 nominal column(s): 'colour' (3)",
        "2 missing value(s); 5 inputs after encoding",
        "classification, 2 classes: 'a', 'b'",
        "target: 'kind'",
    ]


def test_the_encoding_is_fitted_on_the_pool():
    x = pd.DataFrame({"n": [1, 3, None, 7, None], "c": ["p", "q", "p", "new", None], "same": [2, 2, 2, 9, 2]})
    data = bvd.Data(x[:3], list("aba"), x[3:], list("ab"))
    assert data.x.tolist() == [[-1, 0, 1, 0, 0], [1, 0, 0, 1, 0], [0, 1, 1, 0, 0]]
    assert data.x_eval.tolist() == [[5, 0, 0, 0, 0], [0, 1, 0, 0, 0]]


VARIANTS = {
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "a byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "blank rows": "\n" + CLEAN.replace("b\n", "b\n\n,,,\n"),
    "a title": "Samples, by kind\n\n" + CLEAN,
    "a padded title": "Samples,,,\n" + CLEAN,
    "letter case and spaces": CLEAN.replace(HEADER, HEADER.upper()).replace(",", " , "),
    "quotes": re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN),
    "empty cells": CLEAN.replace("?", ""),
    "NA": CLEAN.replace("?", "NA"),
    "trailing commas": CLEAN.replace("\n", ",\n"),
    "single quotes": re.sub(r"[^,\n]+", r"'\g<0>'", CLEAN),
    "aligned by spaces and tabs": CLEAN.replace("dark blue", '"dark blue"').replace(",", "   ", 20).replace(",", "\t"),
    "aligned, with single quotes": " " + CLEAN.replace("dark blue", "'dark blue'").replace(",", " \xa0 "),
    "full-width digits": CLEAN.replace("3.25", "３．２５"),
    "carriage returns": CLEAN.replace("\n", "\r"),
    "a row of totals": CLEAN + "96.5,Total,21,\n",
    "row names": "".join(f"{n - 1 if n else ''},{line}\n" for n, line in enumerate([HEADER, *ROWS])),
}


@pytest.mark.parametrize("text", VARIANTS.values(), ids=VARIANTS)
def test_a_file_as_people_save_it(text, read, clean):
    assert_alike(read(text), clean)


def test_no_header_gzip_and_another_encoding(read, clean):
    assert_alike(read("\n".join(ROWS), target=-1), clean)
    assert_alike(read(gzip.compress(VARIANTS["tabs"].encode()), "T.TSV.GZ"), clean)
    assert_alike(read(CLEAN.encode("utf-16"), encoding="utf-16"), clean)


def test_aligned_text_without_quotes(read, clean):
    assert_alike(read(CLEAN.replace("dark blue", "blue").replace(",", " \t ").replace("\n", " \n\n")), clean)


def test_arff_dense_sparse_and_gzipped(read, clean):
    rows = [row.replace("dark blue", "'dark blue'") for row in ROWS]
    sparse = [
        "{" + ", ".join(f"{at} {cell}" for at, cell in enumerate(row.split(",")) if cell not in ("0", "red", "a")) + "}"
        for row in rows
    ]
    assert_alike(read(ARFF + "\n".join(rows), "t.arff", None), clean)
    assert_alike(read(gzip.compress((ARFF + "\n".join(sparse)).encode()), "t.arff.gz"), clean)


def test_arff_keeps_numbers_that_are_declared_nominal(read):
    text = ARFF.replace("integer", "{0,1,2,3,4}") + "\n".join(ROWS).replace("dark blue", "red")
    assert read(text, "t.arff").columns["count"] == "nominal"


@pytest.mark.slow
def test_parquet_excel_and_openml(clean, tmp_path, monkeypatch):
    frame = pd.read_csv(io.StringIO(CLEAN), na_values="?")
    frame.set_axis(range(12, 0, -1)).to_parquet(tmp_path / "t.parquet")
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        frame.to_excel(book, sheet_name="Rows", index=False, startrow=2, startcol=1)
        book.sheets["Rows"]["A1"] = "A title"
        frame[:2].to_excel(book, sheet_name="Notes")
    assert_alike(bvd.datasets.table(tmp_path / "t.parquet", "kind"), clean)
    assert_alike(bvd.datasets.table(tmp_path / "t.xlsx", "kind", sheet="rows"), clean)
    with pytest.raises(ValueError, match=r"\['Rows', 'Notes'\]; choose one with sheet="):
        bvd.datasets.table(tmp_path / "t.xlsx", "kind")
    frame.assign(length=frame.length.map(lambda n: str(n).replace(".", ","))).to_excel(tmp_path / "text.xlsx")
    assert_alike(bvd.datasets.table(tmp_path / "text.xlsx", "kind"), clean)
    found = SimpleNamespace(frame=frame.astype({"colour": "category", "kind": "category"}), target_names=["kind"])
    monkeypatch.setattr("sklearn.datasets.fetch_openml", lambda **_: found)
    assert_alike(bvd.datasets.openml(2), clean)


def test_a_failed_download_says_what_to_do(monkeypatch):
    def offline(**_):
        raise OSError("no network")

    monkeypatch.setattr("sklearn.datasets.fetch_openml", offline)
    with pytest.raises(OSError, match=r"no network.*openml.org/d/2 and read it with datasets.table"):
        bvd.datasets.openml(2)


def many(cell, target=lambda n: "ab"[n % 2]):
    return "x,kind\n" + "".join(f"{cell(n)},{target(n)}\n" for n in range(100))


def test_an_integer_price_is_a_regression_target(read):
    data = read(many(str, lambda n: 1000 * (n % 40) + 500))
    assert data.task == "regression"
    assert data.y.max() > 30_000
    frame = pd.DataFrame({"x": np.arange(100.0), "price": np.arange(100) * 1000})
    with pytest.raises(ValueError, match="class labels or regression targets"):
        bvd.Data.split(frame[["x"]], frame.price, pool=50)


@pytest.mark.parametrize(
    ("content", "message", "remedy"),
    [
        (
            CLEAN.replace("3.25,", "n.a.,", 1),
            "'length' holds numbers, but also 'n.a.' at line 4",
            {"missing": ["n.a.", "?"]},
        ),
        (many(lambda n: f"id{n}"), "100 different values in 100 rows, like an identifier", {"nominal": "x"}),
        (many(lambda n: f"${n % 9}"), "numbers with a unit", {"nominal": "all"}),
        (many(lambda n: f"{n % 25} mm"), "unit.*'0 mm' at line 2", {"numeric": "x"}),
        (many(lambda n: f"{n}.5kg"), "numbers with a unit", {"numeric": "x"}),
        (many(lambda n: f"{n % 7} km/h"), "numbers with a unit", {"nominal": "x"}),
        (many(lambda n: f"{n % 2}kg"), "numbers with a unit", {"numeric": "x"}),
        (many(lambda n: f"{n % 7} l/100km"), "numbers with a unit", {"numeric": "x"}),
        (many(lambda n: f"5 ft {n % 7} in"), "numbers with a unit", {"nominal": "x"}),
        (CLEAN + "500,Total of all,90,a\n", "line 14 .* totals.*labelled", {"totals": True}),
        (many(lambda n: f"USD {n % 7}"), "numbers with a unit", {"numeric": "x"}),
        (many(lambda n: f"{n % 7} °C" if n % 9 else "unknown"), "unit", {"numeric": "x", "missing": "unknown"}),
        (CLEAN + "3,Total,1,a\n", "line 14 .* totals.*labelled", {"totals": False}),
        (CLEAN + "96.5,,21,a\n", "line 14 .* totals.*sums", {"totals": True}),
        (many(lambda n: ["Red", "red"][n % 2]), "both 'Red' and 'red'", {"nominal": "x"}),
        (many(lambda n: ["red", "red."][n % 2]), "both 'red' and 'red.'", {"nominal": "x"}),
        (many(lambda n: ["r\xe9d", "re\u0301d"][n % 2]), r"both 're.u0301d' and 'r.xe9d'", {"nominal": "x"}),
        (many(lambda n: f'"1,{n + 100}"'), "decimals or thousands", {"decimal": "."}),
        (many(str, lambda n: 500 * (n % 5)), "class labels or regression targets", {"task": "regression"}),
        (CLEAN.replace(",4,a", ",4,"), "'kind' is missing at line 6", {"drop_unlabelled": True}),
        (many(str).replace(",", " "), "has one column.*separator=", {"separator": " "}),
        (CLEAN.replace("red", "rød").encode("cp1252"), "not UTF-8.*encoding=", {"encoding": "cp1252"}),
        (CLEAN.replace("kind", "sort"), r"no column 'kind'.*'sort'", {"target": "sort"}),
        (CLEAN.replace("count", "kind"), r"positions \[2, 3\]", {"target": 3}),
        (CLEAN + "1,red\n", "line 14 .* has 2 cell", None),
        (CLEAN + '1,"red,2,a\n', "line 14 .* quote", None),
        (CLEAN.replace("3.25,", "inf,", 1), "finite.*line 4", None),
        ("+1 1:0.5 3:2\n-1 2:1e-3 3:1\n", "LIBSVM.*load_svmlight_file", None),
        ("", "is empty", None),
        (HEADER, "no rows", None),
    ],
    ids=range(30),
)
def test_what_could_be_misread_is_refused_with_the_way_out(content, message, remedy, read):
    with pytest.raises(ValueError, match=message):
        read(content)
    if remedy:
        assert len(read(content, **remedy).y) >= 7


@pytest.mark.parametrize("name", ["t.arff", "t.parquet", "t.xlsx", "t.csv.gz"])
def test_a_file_of_another_kind_is_named(name, read):
    with pytest.raises(ValueError, match=re.escape(name)):
        read(CLEAN, name)


def test_the_limits(read, tmp_path, monkeypatch):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(2**30 + 1)
    with pytest.raises(ValueError, match="limit of 1 GiB"):
        bvd.datasets.table(tmp_path / "huge.csv", 0)
    monkeypatch.setattr(limits, "TEXT_CELLS", 50)
    with pytest.raises(ValueError, match="52 cells, but the limit for its format is 50"):
        read(CLEAN)
    monkeypatch.setattr(limits, "TEXT_BYTES", 1000)
    with pytest.raises(ValueError, match="more than the limit"):
        read(gzip.compress(b"0" * 2000), "t.csv.gz")


@pytest.mark.parametrize("cells", ["1st,2nd,3rd,4th", "1a,1b,2a,3c", "4wd,fwd,rwd", "1 low,2 high", "0 to 4,5 to 9"])
def test_codes_that_start_with_a_digit_are_categories(cells, read):
    assert read(many(lambda n: cells.split(",")[n % (cells.count(",") + 1)])).columns == {"x": "nominal"}


def test_numbers_lose_their_unit_if_it_is_one_unit(read):
    assert_alike(read(many(lambda n: f"{n - 1.5} mm"), numeric="x"), read(many(lambda n: n - 1.5)))
    with pytest.raises(ValueError, match=r"mixes the units \['cm', 'mm'\]"):
        read(many(lambda n: f"{n} {'mc'[n % 2]}m"), numeric="x")


def test_totals_above_and_subtotals_among_the_rows(read):
    def rows(side, start):
        return "".join(f"{side},{n},{10 * n + 0.5}\n" for n in range(start, start + 6))

    clean = read("side,area,price\n" + rows("north", 1) + rows("south", 7), target="price")
    nested = f"{rows('north', 1)}North total,21,213\n{rows('south', 7)}South total,57,573\nTotal,78,786\nMean,6.5,65.5"
    for body in (nested, "SUM:,78,786\n" + rows("north", 1) + rows("south", 7)):
        data = read("side,area,price\n" + body, target="price")
        assert_alike(data, clean)
        assert "row(s) of totals" in data.describe()


STATISTICS = {
    "in words": ["Minimum", "Maximum", "Mean", "SD"],
    "after a total": ["Total", "Average", "Std. dev.", "Min", "Max"],
    "from pandas": ["count", "mean", "std", "min", "25%", "50%", "75%", "max"],
    "alone": ["Median"],
    "with an unknown one": ["Min", "Max", "Spread"],
}


@pytest.mark.parametrize("labels", STATISTICS.values(), ids=STATISTICS)
def test_rows_of_statistics_are_never_data(labels, read):
    rows = "".join(f"t{n},{n % 7}.5,{n * n % 11}.25\n" for n in range(30))
    block = "".join(f"{label},{at}.1,{at}.7\n" for at, label in enumerate(labels))
    options = {"target": "b", "drop": "trial"}
    clean = read("trial,a,b\n" + rows, **options)
    with pytest.raises(ValueError, match=r"line 32 .*totals=True"):
        read("trial,a,b\n" + rows + block, **options)
    assert_alike(read("trial,a,b\n" + rows + block, totals=True, **options), clean)
    assert len(read("trial,a,b\n" + rows + "Max,1.5,2.5", out_of_bag=True, **options).y) == 31


NUMBERINGS = {
    "from 1": ("no", lambda n: n + 1),
    "downwards": ("no", lambda n: 5000 - n),
    "with gaps": ("no", lambda n: n + n // 7),
    "by tens": ("no", lambda n: 10 * n),
    "shuffled": ("no", lambda n: 37 * n % 100),
    "named so": ("PatientId", lambda n: 37 * n % 100 * 13 + n % 3),
}


@pytest.mark.parametrize(("name", "number"), NUMBERINGS.values(), ids=NUMBERINGS)
def test_a_column_that_numbers_the_rows_is_no_input(name, number, read):
    text = f"{name},x,kind\n" + "".join(f"{number(n)},{n % 7},{'ab'[n // 50]}\n" for n in range(100))
    with pytest.raises(ValueError, match=rf"(?s)only numbers the rows.*drop=\['{name}'\]"):
        read(text)
    with pytest.raises(ValueError, match="only numbers the rows"):
        read(text + ",3,b")
    assert read(text, numeric=name).inputs == 2
    frame = pd.read_csv(io.StringIO(text))
    x = frame[[name, "x"]]
    for make in (
        partial(bvd.Data.split, pool=50),
        bvd.Data.out_of_bag,
        lambda x, y: bvd.Data(x[:70], y[:70], x[70:], y[70:]),
    ):
        with pytest.raises(ValueError, match="only numbers the rows"):
            make(x, frame.kind)
        assert make(x.astype(float), frame.kind).inputs == 2


def test_tab_separated_text_needs_no_quoting(read):
    rows = "".join(f"{n % 5}\t{'say' if n % 3 else '@Wait,@ it says'}\t{'ab'[n % 2]}\n" for n in range(12))
    data = read("x\tnote\tkind\n" + rows.replace("@", '"'))
    assert data._columns.levels[1] == ('"Wait," it says', "say")


def test_a_category_named_total_is_data(read):
    assert len(read(many(lambda n: ["partial", "total", "none", "none"][n % 4], str), task="regression").y) == 66


def test_all_unusable_columns_are_named_with_the_drop_that_settles_them(read):
    text = "id,name,size,age,kind\n" + "".join(f"t{n},p {n},{n % 9} mm,{n % 7},{'ab'[n % 2]}\n" for n in range(40))
    with pytest.raises(ValueError, match=r"(?s)'name'.*'size'.*drop=\['id', 'name', 'size'\] \(--drop=id,name,size"):
        read(text, drop="id")
    assert read(text, drop=["id", "name", "size"]).columns == {"age": "numeric"}
    frame = pd.read_csv(io.StringIO(text))
    with pytest.raises(ValueError, match=re.escape(".drop(columns=['id', 'name', 'size'])")):
        bvd.Data.split(frame.iloc[:, :4], frame.kind, pool=20)
    with pytest.raises(ValueError, match="like an identifier"):
        bvd.Data.out_of_bag(frame[["name", "age"]], frame.kind)


def long(line_700, first="{n}"):
    lines = [f"{first.format(n=n)},{n % 7}.5,{'ab'[n % 2]}" for n in range(800)]
    lines[698] = line_700
    return "\n".join(["x,z,kind", *lines])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1,2.5", "line 700 .* has 2 cell"),
        ("1,2.5,a,9", "line 700 .* has 4 cell"),
        ("1,2.5,a,,,9", "line 700 .* has 6 cell"),
        ('1,2.5,"a\n2,3.5,"b"', "line 700 .* quote"),
        ("1,none,a", "'none' at line 700"),
        ("True,2.5,a", "'True' at line 700"),
        ("\n,,\n?,?,?", "'kind' is missing at line 702"),
        ("\n,,\n?,?,", "'kind' is missing at line 702"),
    ],
)
def test_a_fault_below_the_first_rows_is_found(line, message, read):
    with pytest.raises(ValueError, match=message):
        read(long(line))


@pytest.mark.parametrize(
    "line", ["1000,2.5,a,,,", '1000,2.5, "a"', "\n,,\n1000,2.5,a", '"1,000", 2.5 , "a"', "\n,,\n  \n1e3,2.5,a"]
)
def test_another_spelling_below_the_first_rows(line, read):
    assert_alike(read(long(line)), read(long("1000,2.5,a")))


def test_a_file_that_ends_within_quotes_is_refused(read):
    with pytest.raises(ValueError, match=r"line 802 .* quote that is not closed"):
        read(long('1,2.5,"a"') + '\n800,1.5,"b')


@pytest.mark.parametrize("separator", [",", ", "])
def test_text_after_a_quote_is_forgiven_where_every_row_stays_whole(separator, read):
    assert read(long('1,2.5,"a"b').replace(",", separator)).classes == ("a", "ab", "b")


def test_a_cell_may_span_lines_and_later_lines_are_still_counted(read):
    assert read(long('1,2.5,"a\nb"')).classes == ("a", "a\nb", "b")
    with pytest.raises(ValueError, match="'kind' is missing at line 803"):
        read(long('1,2.5,"a\nb"') + "\n800,1.5,")


def test_a_decimal_mark_that_shows_late(read):
    text = many(str) + many(str)[7:] * 6
    assert_alike(read((text + "1.5,a").replace(",", ";").replace(".", ",")), read(text + "1.5,a"))
    with pytest.raises(ValueError, match="decimals or thousands"):
        read(text.replace(",", ";") + "1.234;a")


def test_numbers_are_read_to_the_last_bit(read):
    numbers = [-0.0, *np.random.default_rng(0).lognormal(0, 20, 99).tolist()]
    data = read(many(lambda n: repr(numbers[n]).removesuffix(".0")), out_of_bag=True)
    assert data._columns.pool.tobytes() == np.array(numbers).tobytes()
    assert np.signbit(read(many(lambda n: n or "-0"), out_of_bag=True)._columns.pool[0, 0])


def test_numbers_declared_nominal_keep_their_spelling(read):
    assert read(many(lambda n: ["1", "1.0", "10", "2"][n % 4]), nominal="x").inputs == 4


def test_points_keep_their_rows_and_columns_and_clusters_stay_whole(read, tmp_path):
    rows = (f"{2**60 + n},p{n % 6},{n % 7},{'' if n == 3 else 'ab'[n % 2]}\n\n" for n in range(36))
    data = read("id,patient,x,kind\n" + "".join(rows), drop="id", clusters="patient", drop_unlabelled=True)
    run = bvd.measure(bvd.KNN(1), data, bvd.Bootstrap(2, 20), progress=False)
    points = pd.read_csv(tmp_path / "t.csv", dtype={"id": str}).iloc[run.row_numbers]
    assert run.columns.to_dict("list") == points.to_dict("list")
    assert data.columns == {"x": "numeric"}
    assert points.patient.nunique() == len(data.eval_clusters.unique()) == 6 - len(data.clusters.unique())
    with pytest.raises(ValueError, match="needs a cluster, but 'colour' is missing at line 6"):
        read(CLEAN, clusters="colour")


def test_an_option_that_the_format_ignores_is_warned_of(read):
    with pytest.warns(UserWarning, match="sheet= .* no effect"):
        read(CLEAN, sheet="first")


def test_a_sparse_set_from_openml(read, tmp_path, monkeypatch):
    """scikit-learn's own parser reads it; only the downloads are stood in for."""
    names = {"x": "numeric", "colour": "nominal", "kind": "nominal"}
    header = "@relation r\n@attribute x numeric\n@attribute colour {red,blue}\n@attribute kind {a,b}\n@data\n"
    text = header + "".join(f"{{0 {n + 1}{', 1 blue' * (n % 3 == 0)}{', 2 b' * (n % 2)}}}\n" for n in range(12))
    description = {"description": "", "format": "Sparse_ARFF", "status": "active", "default_target_attribute": "kind"}
    description |= {"url": "file:r", "file_id": 1, "md5_checksum": hashlib.md5(text.encode()).hexdigest()}
    flags = {"is_ignore": "false", "is_row_identifier": "false", "number_of_missing_values": "0"}
    features = [
        {"name": name, "index": index, "data_type": kind, "is_target": str(name == "kind").lower(), **flags}
        for index, (name, kind) in enumerate(names.items())
    ]
    monkeypatch.setattr("sklearn.datasets._openml._get_data_description_by_id", lambda *_, **__: description)
    monkeypatch.setattr("sklearn.datasets._openml._get_data_features", lambda *_, **__: features)
    monkeypatch.setattr("sklearn.datasets._openml._open_openml_url", lambda *_, **__: io.BytesIO(text.encode()))
    expected = read(text, "t.arff")
    monkeypatch.setenv("SCIKIT_LEARN_DATA", str(tmp_path))
    assert_alike(bvd.datasets.openml(1), expected)


@pytest.mark.parametrize("cell", ["nan(ind)", "-nan(ind)"])
def test_a_late_word_that_looks_like_nan_is_refused_by_its_line(cell, read):
    rows = [f"{n + 0.5},{'ab'[n % 2]}" for n in range(600)]
    rows[550] = f"{cell},a"
    with pytest.raises(ValueError, match="line 552"):
        read("\n".join(["length,kind", *rows]))
