import pytest

from bvd_torch import cli


@pytest.fixture
def bvd_command(capsys, tmp_path, monkeypatch):
    """Runs a command line in a new folder, and gives its stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        found = cli.main(line.split() if isinstance(line, str) else line)
        out, err = capsys.readouterr()
        assert found == status, err
        assert status == 0 or err.splitlines()[-1].startswith("bvd: error: ")
        return out, err

    return run
