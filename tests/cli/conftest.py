import sys
from typing import NamedTuple

import pytest

from trilith._cli import main


class Run(NamedTuple):
    status: int
    output: str
    remarks: list[str]


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs a command line in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["trilith", *line.split(" ")])
        with pytest.raises(SystemExit) as ending:
            main()
        output, errors = capsys.readouterr()
        return Run(ending.value.code, output, errors.splitlines())

    return run
