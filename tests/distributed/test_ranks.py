from pathlib import Path

import pytest
from support.processes import output_of, start_torchrun


@pytest.mark.parametrize(
    ("ranks", "place"), [(2, "cpu"), (3, "cpu"), (4, "cpu"), pytest.param(3, "cuda", marks=pytest.mark.gpu)]
)
def test_one_matrix_on_gloo_ranks(ranks, place):
    assert output_of(start_torchrun(ranks, Path(__file__).parent / "on_each_rank.py", place)) == "passed\n" * ranks
