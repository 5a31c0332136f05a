from pathlib import Path

from support.processes import output_of, start_torchrun


def test_two_ranks_under_torchrun():
    assert output_of(start_torchrun(2, Path(__file__).parent / "on_two_ranks.py")) == "passed\n" * 2
