import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from support.processes import start_python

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


@pytest.fixture
def capped_command(monkeypatch, tmp_path):
    """Runs one with so many bytes to spare. It gets a new process, since this one's free heap would be room too."""
    if sys.platform != "linux":
        pytest.skip("only Linux enforces the cap")
    monkeypatch.chdir(tmp_path)

    def run(line, spare):
        process = start_python(Path(__file__).with_name("under_a_cap.py"), str(int(spare)), *line.split(" "))
        output, errors = process.communicate()
        return Run(process.returncode, output, errors.splitlines())

    return run
