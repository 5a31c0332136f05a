import pytest
import torch

from trilith._distributed.grid import owner_of, panel_width
from trilith._distributed.shares import run_of


@pytest.mark.parametrize(("order", "ranks"), [(100_000, 2), (100_000, 3), (200_000, 8), (600_000, 64)])
def test_ranks_get_about_the_same_memory_and_work(order, ranks):
    width = panel_width(order, ranks)
    starts = torch.arange(0, order, width, dtype=torch.float64)
    entries = (order - starts) * (order - starts).clamp(max=width)
    owners = torch.tensor([owner_of(panel, ranks) for panel in range(len(starts))])
    # The entries, their updates in the factorisation, and their sweeps in the inverse.
    for cost in (entries, entries * starts, entries * (order - starts)):
        totals = owners.bincount(cost)
        assert totals.max() < 1.06 * totals.mean()
    assert entries[0] < order**2 / ranks / 7


@pytest.mark.parametrize("size", [1, 2, 5, 8, 9])
def test_runs_are_torch_s_chunks(size):
    chunks = [chunk.tolist() for chunk in torch.arange(size).chunk(4)]
    assert [list(run_of(rank, 4, size)) for rank in range(4)] == chunks + [[]] * (4 - len(chunks))
