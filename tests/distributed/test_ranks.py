import json
from pathlib import Path

import pytest
from support.processes import output_of, start_python, start_torchrun


@pytest.mark.parametrize(
    ("ranks", "place"), [(2, "cpu"), (3, "cpu"), (4, "cpu"), pytest.param(3, "cuda", marks=pytest.mark.gpu)]
)
def test_one_matrix_on_gloo_ranks(ranks, place):
    assert output_of(start_torchrun(ranks, Path(__file__).parent / "on_each_rank.py", place)) == "passed\n" * ranks


def test_the_benchmark_s_one_rank_is_as_accurate_as_the_plain_call(quick_device, tmp_path):
    """On a GPU it runs over NCCL."""
    command = f"-m trilith bench distributed --shape 1700 --device {quick_device} --json"
    output_of(start_python(*command.split(), tmp_path / "out.json"))
    (series,) = json.loads((tmp_path / "out.json").read_text())["series"]
    ours, plain = series["cases"][0]["errors"].values()
    assert 0 < ours <= max(2 * plain, 2.5e-7)
