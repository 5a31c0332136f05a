import re
from dataclasses import replace

import numpy as np
import pytest
import torch

import trilith
from trilith import linear, matmul, plan_gemm


def ones(*shape, **options):
    return torch.ones(shape, **options)


def plan(dtype=torch.float32, device="sm_90", **options):
    return plan_gemm(64, 64, 100_000, dtype, device=device, **options)


X, W = ones(4, 3), ones(6, 3)

REFUSALS = [
    (lambda: matmul(X, W), r"shapes \(4, 3\) and \(6, 3\), which cannot"),
    (lambda: matmul(ones(3), ones(4)), r"shapes \(3,\) and \(4,\), which cannot"),
    (lambda: matmul(X, W.mT, out_dtype="float32"), "out_dtype is 'float32'"),
    (lambda: linear(X, W, beta=None), "beta is None"),
    (lambda: matmul(ones(2, 1, 1), ones(3, 1, 1)), "cannot be multiplied"),
    (lambda: matmul(ones(), X), "a has shape .*at least 1"),
    (lambda: matmul(X.int(), W.mT.int()), "a is torch.int32"),
    (lambda: matmul(X, W.mT.half()), "b is torch.float16, but a is torch.float32"),
    (lambda: matmul(X, W.mT.to("meta")), "b is on meta"),
    (lambda: matmul(X, W.mT, out_dtype=torch.float64), "out_dtype is torch.float64, but torch.float32 operands"),
    (lambda: matmul(X, W.mT, precision="high"), "precision is 'high'"),
    (lambda: matmul(X, W.mT, out=ones(4, 6).half()), "out is torch.float16"),
    (lambda: matmul(a := ones(3, 3), ones(3, 3), out=a), "out overlaps a"),
    (lambda: matmul(ones(3, 3), b := ones(3), out=b), "out overlaps b"),
    (lambda: matmul(X, W.mT, plan="tall"), "plan is 'tall'"),
    (lambda: matmul(X, W.mT, plan=plan(torch.half)), "plan is for torch.float16"),
    (lambda: matmul(X, W.mT, plan=plan(precision="fast")), "plan is for torch.float32, 'fast'"),
    (lambda: matmul(X, W.mT, plan=plan(device="sm_80")), "plan is for sm_80, but H100 is sm_90"),
    (lambda: matmul(ones(2000, 64), ones(64, 2000), plan=plan()), "needs a plan without"),
    (lambda: matmul(ones(4, 3, requires_grad=True), W.mT, out_dtype=torch.float8_e5m2), "this function has none"),
    (lambda: linear(X, W.mT), r"weight has shape \(3, 6\), but x needs \(N, 3\)"),
    (lambda: linear(X, W, ones(4)), r"bias has shape \(4,\), but must broadcast to \(6,\)"),
    (lambda: linear(X, W, activation="gelu"), "activation is 'gelu', but one of relu, gelu_tanh"),
    (lambda: linear(X, W[:5], activation="geglu"), "5 rows, but geglu needs an even"),
    (lambda: linear(X, W, activation="geglu", residual=ones(4, 6)), r"residual .* broadcast to \(4, 3\)"),
    (lambda: linear(X, W, x_scale=ones(4)), r"x_scale has shape \(4,\), but must broadcast to \(4, 1\)"),
    (lambda: linear(X, W, beta=ones(2)), "beta has shape .* one number"),
    (lambda: linear(X, W, out_scale="2"), "out_scale is '2', but a real number"),
    (lambda: linear(X, W, residual=(r := ones(5, 6))[1:], out=r[:4]), "out overlaps residual"),
    (lambda: linear(X, W, (r := ones(4, 6))[0], out=r), "out overlaps bias"),
    (lambda: linear(X, ones(6, 3, requires_grad=True)), "this function has none"),
    (lambda: torch.func.jvp(lambda x: linear(x, W), (X,), (X,)), "this function has none"),
    (lambda: torch.vmap(lambda x: linear(x, W))(ones(2, 4, 3, requires_grad=True)), "this function has none"),
    (lambda: plan_gemm(-1, 1, 1, torch.half, device="sm_80"), "m is -1"),
    (lambda: plan_gemm(1, 1, 1, torch.half, batch=True, device="sm_80"), "batch is True"),
    (lambda: plan(torch.int8), "dtype is torch.int8"),
    (lambda: plan(tile=(100, 64, 32)), r"tile is \(100, 64, 32\), but .* sides from \(16, 32,"),
    (lambda: plan(tile=(64, 64)), r"tile is \(64, 64\), but three integers"),
    (lambda: plan(tile=(256, 256, 64)), "does not fit"),
]


@pytest.mark.parametrize(("call", "message"), REFUSALS, ids=[message for _, message in REFUSALS])
def test_a_bad_argument_is_refused_before_any_launch(emulator, call, message):
    with pytest.raises(trilith.ArgumentError, match=message):
        call()
    assert emulator.launches == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.half], ids=["a CUDA kernel", "Triton's"])
@pytest.mark.parametrize(("field", "value"), [("split_k", 0), ("tile", (48, 64, 32)), ("warps", 7), ("stages", 99)])
def test_a_plan_that_was_changed_to_what_cannot_run_is_refused(emulator, dtype, field, value):
    with pytest.raises(trilith.ArgumentError, match=re.escape(f"{field}={value}") + ".* cannot run"):
        matmul(X.to(dtype), W.mT.to(dtype), plan=replace(plan(dtype), **{field: value}))
    assert emulator.launches == []


def test_numpy_operands_and_scalars(emulator):
    a, out = np.arange(6.0).reshape(2, 3)[:, ::-1], np.empty((2, 2))
    linear(a, a, x_scale=np.float32(2), out=out)
    np.testing.assert_array_equal(out, 2 * a @ a.T)
