"""Both kernels that swap rows, for any pivots that a caller may give."""

import pytest
import torch
from support.plans import forget_plans

from trilith._ops.getrf import laswp
from trilith._ops.getrf.reference import swapped
from trilith._torch.operation import launch


@pytest.fixture(params=["sparse", "staged"])
def kernel(request, monkeypatch):
    monkeypatch.setattr(laswp, "_ROWS_TO_STAGE_FOR_A_SWAP", 10**6 * (request.param == "staged"))
    monkeypatch.setattr(laswp, "_STAGING_THREADS", 256)
    forget_plans()
    yield
    forget_plans()


@pytest.mark.parametrize("is_reversed", [False, True])
@pytest.mark.parametrize(("rows", "count", "columns"), [(1, 1, 1), (45, 33, 19), (300, 300, 2), (700, 70, 90)])
def test_any_pivots_in_any_layout(device, kernel, rows, count, columns, is_reversed):
    """Some name a row above, some the same row again and again, and some none."""
    b = torch.randn(4, rows, columns, device=device)
    pivots = torch.randint(1, rows + 1, (4, count, 1), dtype=torch.int32, device=device)
    pivots[1], pivots[2, ::7], pivots[3, :, 0] = rows, rows + 1, torch.arange(count).add(2).clamp(max=rows)
    expected, by_columns = swapped(b, pivots, is_reversed), b.mT.contiguous().mT
    for source, out in ((b, torch.empty_like(by_columns)), (by_columns, by_columns), (b, b)):
        assert launch(laswp.build, out=out, B=source, pivots=pivots, is_reversed=is_reversed)
        torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)
