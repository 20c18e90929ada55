from datetime import datetime

import numpy as np
import pytest

HEADER = "@relation r\n@attribute len numeric\n@attribute hue {red,'dark blue'}\n@attribute kind {a,b}\n@data\n"
BODY = "1.5,red,a\n?,'dark blue',b\n0,red,b\n"
CLEAN = HEADER + BODY
FORMS = {
    "a range": CLEAN.replace("numeric", "INTEGER [0, 20]"),
    "comments": CLEAN.replace("\n", " % it's a {comment\n%\n"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " "),
    "trailing and doubled commas": HEADER + BODY.replace(",", ",,").replace("\n", ",\n"),
    "no space before a brace": CLEAN.replace(" {", "{"),
    "indented, with CRLF": CLEAN.replace("\n", "\r\n  "),
    "double quotes and escapes": CLEAN.replace("'dark blue'", r'"dark\40blue"').replace("1.5", "'1.5'"),
    "weights of attributes": CLEAN.replace("numeric", "numeric {2}").replace("b}", "b} {0.5}"),
    "equal weights of rows": HEADER + BODY.replace("\n", ", {2}\n"),
    "Java's numbers": CLEAN.replace("1.5", "+15e-1f"),
    "sparse": HEADER + "{0 1.5}\n{0 ?, 1 'dark blue', 2 b} {1}\n{2 b}",
    "an empty cell": CLEAN.replace("?", ""),
    "the end-of-file mark of DOS": CLEAN + "\x1a",
}


@pytest.fixture
def arff(read):
    return lambda text, **options: read(text, "t.arff", None, out_of_bag=True, **options)


@pytest.mark.parametrize("text", FORMS.values(), ids=FORMS)
def test_the_forms_of_one_table(text, arff):
    data = arff(text)
    np.testing.assert_array_equal(data._columns.pool, [[1.5, 1], [np.nan, 0], [0, 1]])
    assert data._columns.levels == (None, ("dark blue", "red"))
    assert data.y.tolist() == [0, 1, 1]


def test_quoted_marks_are_values(arff):
    text = CLEAN.replace("red", "'?'").replace("'dark blue'", r"'it\'s {50%}, \\'")
    assert arff(text)._columns.levels[1] == ("?", "it's {50%}, \\")
    assert arff(CLEAN.replace("red", "10%"))._columns.levels[1] == ("10%", "dark blue")


@pytest.mark.parametrize(
    ("pattern", "spelling"),
    [
        ("", "%Y-%m-%dT%H:%M:%S"),
        ("", "%Y-%m-%dT%H:%M:%S.000Z"),
        ('"yyyy-MM-dd HH:mm:ss"', '"%Y-%m-%d %H:%M:%S"'),
        ("yyMMddHHmm", "%y%m%d%H%M"),
        ("\"EEE, d MMM yyyy 'at' h:mm a Z\"", "'%a, %d %b %Y at %I:%M %p +0200'"),
    ],
)
def test_dates_become_seconds(pattern, spelling, arff):
    first = datetime(1999, 12, 31, 23, 30).strftime(spelling)
    later = datetime(2000, 3, 1, 0, 30).strftime(spelling)
    data = arff(HEADER.replace("numeric", f"date {pattern}") + f"{later},red,a\n?,red,b\n{first},red,b")
    np.testing.assert_array_equal(data._columns.pool[:, 0], [(60 * 24 + 1) * 3600, np.nan, 0])


def test_a_declared_number_is_not_silently_a_class(arff):
    text = "@relation r\n@attribute x real\n@attribute y real\n@data\n" + "1,0\n2,1\n3,2\n" * 4
    for kind in ("real", "integer"):
        declared = text.replace("y real", f"y {kind}")
        with pytest.raises(ValueError, match=f"declared {kind}.*task="):
            arff(declared)
        assert arff(declared, task="classification").classes == (0, 1, 2)
        assert arff(declared, task="regression").y[:3].tolist() == [0, 1, 2]


def test_a_year_of_two_digits_is_read_as_by_weka(arff):
    data = arff(HEADER.replace("numeric", "date yy-MM") + "66-01,red,a\n70-01,red,b")
    assert data._columns.pool[:, 0].tolist() == [0, (4 * 365 + 1) * 86400]


def test_what_a_table_cannot_hold_is_said(arff):
    bag = "@attribute bag relational\n@attribute f numeric\n@end bag\n@attribute len"
    text = HEADER.replace("@attribute len", bag) + "".join(f"'1\\n2',{row}\n" for row in BODY.splitlines())
    with pytest.raises(ValueError, match=r"(?s)'bag' is relational.*drop=\['bag'\]"):
        arff(text)
    assert list(arff(text, drop="bag").columns) == ["len", "hue"]
    with pytest.raises(ValueError, match="different weights"):
        arff(CLEAN + "2,red,a,{5}")


def test_marks_of_missing_values_apply_to_declared_types(arff):
    assert np.isnan(arff(CLEAN, missing=["0", "red"])._columns.pool).sum(0).tolist() == [2, 2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "1,green,a", "line 9 .* 'green' for 'hue'.*declared values"),
        (CLEAN + "one,red,a", "line 9 .* not a number"),
        (CLEAN + "1,red", "line 9 .* 2 value"),
        (CLEAN + "1,dark blue,a", "line 9 .* 4 value.*quote"),
        (CLEAN + "{3 a}", "line 9 .* indices from 0 to 2"),
        (CLEAN.replace("numeric", "date yyyy-MM-dd"), "line 6 .* not a date"),
        (CLEAN.replace("numeric", "float"), "line 2 .* must declare"),
        (HEADER.replace("@data", ""), "no line @data"),
    ],
    ids=range(8),
)
def test_a_fault_is_named_by_its_line(text, message, arff):
    with pytest.raises(ValueError, match=message):
        arff(text)
