"""The programs of large problems, which are built but not run."""

import math

import pytest
import torch

import trilith
from trilith._jit.arguments import Pointer
from trilith._ops.gesv.build import build as gesv
from trilith._ops.getrf.build import build as getrf
from trilith._tensor.folding import Operand


def operand(name, dtype, *shape):
    return Operand(Pointer(name, dtype), shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))


def solving(architecture, dtype, kind, batch, n, columns):
    """Without columns, an inverse."""
    a, info = operand("A", dtype, batch, n, n), operand("info", torch.int32, batch)
    b, x = operand("B", dtype, batch, n, columns) if columns else None, operand("X", dtype, batch, columns or n, n).mT
    return gesv(trilith.device_info(architecture), x, info, a, b, kind)


@pytest.mark.parametrize(
    ("architecture", "shape", "is_refined"),
    [
        ("sm_90", (1, 16384, 1), True),
        ("sm_90", (1, 16384, 8), False),
        ("sm_90", (1, 4096, 1), False),
        ("sm_89", (1, 4096, 1), True),
        ("sm_89", (64, 1024, 7), True),
        ("sm_89", (1, 1024, 1), False),
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", ["general", "positive definite"])
def test_gpus_with_slow_float64_refine_at_smaller_sizes(architecture, shape, is_refined, kind):
    launches = solving(architecture, torch.float64, kind, *shape).launches
    assert any(getattr(launch.kernel, "entry", None) == "residual" for launch in launches) == is_refined


def test_the_workspace_at_order_32768_is_within_twice_the_inputs_and_outputs(dtype):
    n, ints = 32768, torch.int32
    a, matrix_bytes = operand("A", dtype, n, n).mT, n * n * dtype.itemsize
    in_place = getrf(trilith.device_info("sm_90"), a, operand("pivots", ints, n), operand("info", ints), a, True)
    assert in_place.workspace_bytes <= matrix_bytes  # a row-major matrix takes a copy too
    assert solving("sm_90", dtype, "general", 1, n, 0).workspace_bytes <= 2 * 2 * matrix_bytes
    for kind in ("general", "positive definite"):
        assert solving("sm_90", dtype, kind, 1, n, 1).workspace_bytes <= 2 * matrix_bytes
