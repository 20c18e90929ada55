import pytest

from bvd_torch import cli
from bvd_torch.cli import demo


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--device", "cuda"], "no CUDA device"), (["--device", "fast"], "'fast'"), (["--out", __file__], "is a file")],
)
def test_an_error_is_one_line(arguments, message, capsys):
    assert cli.main(["demo", *arguments]) == 1
    out, err = capsys.readouterr()
    assert out == "" and err.count("\n") == 1 and message in err


@pytest.mark.parametrize("arguments", [[], ["demo", "--width"], ["train"]])
def test_wrong_usage_is_one_line(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(arguments)
    assert capsys.readouterr().err.count("\n") == 1


def test_ctrl_c_says_how_to_go_on(monkeypatch, capsys):
    def interrupted(*args, **kwargs):
        raise KeyboardInterrupt

    monkeypatch.setattr(demo, "sweep", interrupted)
    assert cli.main(["demo"]) == 130 and "same command" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["demo", "sweep", "report", "decompose"])
def test_help_shows_examples_that_parse(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main([command, "--help"])
    examples = capsys.readouterr().out.partition("examples:\n")[2].splitlines()
    assert {cli.parse(line.split()[1:]).command for line in examples} == {command}
