import re
from pathlib import Path

import pytest

from bvd_torch import cli


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--device", "cuda"], "no CUDA device"), (["--device", "fast"], "'fast'"), (["--out", __file__], "is a file")],
)
def test_an_error_is_one_line(arguments, message, capsys):
    assert cli.main(["demo", *arguments]) == 1
    out, err = capsys.readouterr()
    assert out == ""
    assert err.count("\n") == 1
    assert message in err


@pytest.mark.parametrize(
    "arguments", [[], ["demo", "--width"], ["train"], ["sweep", "--data", "d", "--out", "o", "--lr", "1,nan"]]
)
def test_wrong_usage_is_one_line(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(arguments)
    assert capsys.readouterr().err.count("\n") == 1


def test_an_unknown_flag_points_to_its_commands_help(capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["demo", "--widths", "2"])
    assert "--widths 2 (see bvd demo --help)" in capsys.readouterr().err


@pytest.mark.parametrize(("name", "status"), [("SIGINT", 130), ("SIGTERM", 143)])
def test_a_signal_says_how_to_go_on(name, status, tmp_path, capsys):
    (tmp_path / "net.py").write_text(f"import signal\nsignal.raise_signal(signal.{name})")
    arguments = ["--data", "digits", "--model", f"{tmp_path / 'net.py'}:net", "--out", str(tmp_path)]
    assert cli.main(["sweep", *arguments]) == status
    assert "same command" in capsys.readouterr().err


def test_an_error_in_the_users_code_names_its_line(bvd_command):
    Path("net.py").write_text("\n1 / 0")
    line = "sweep --data digits --model net.py:net --out out"
    assert re.search(r"ZeroDivisionError.* at line 2 of .*net\.py; --traceback", bvd_command(line, 1)[1])
    with pytest.raises(ZeroDivisionError):
        bvd_command(f"{line} --traceback")


@pytest.mark.parametrize("command", ["demo", "sweep", "report", "decompose"])
def test_help_shows_examples_that_parse(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main([command, "--help"])
    examples = capsys.readouterr().out.partition("examples:\n")[2].splitlines()
    assert {cli.parse(line.split()[1:]).command for line in examples} == {command}
