"""The 33 operators of docs/nn.md's table, each against its formula in float64."""

import math
import re
from pathlib import Path

import pytest
import torch
from support.products import type_name
from support.transformer import E4M3, assert_near, gates, normal, rope_table

import trilith
from trilith import nn

PAGE = (Path(__file__).parents[2] / "docs" / "nn.md").read_text()
CALLS = {int(number): code for number, code in re.findall(r"^\| (\d+) \|.*`(.+)` \|$", PAGE, re.MULTILINE)}
R, D, HD, CAPACITY, VALID, POSITION = 3, 32, 8, 9, 7, 4


def operands(dtype):
    def new(*shape):
        return normal(*shape, dtype=dtype)

    return {
        **{name: new(R, D) for name in ("x", "y", "res", "a")},
        **{name: new(D) for name in ("w", "b")},
        **{name: new(CAPACITY, 1, HD) for name in ("k", "v")},
        "gate": gates(R, D, dtype=dtype),
        "style": new(R, 3 * D),
        "m": new(R, 2 * D),
        "B": new(D, D),
        "a8": normal(R, D, dtype=E4M3),
        "B8": normal(D, D, dtype=E4M3),
        "s": torch.tensor(0.01),
        "sw": torch.tensor(0.3),
        "qkv": new(R, 4 * HD),
        "table": rope_table(R, HD, dtype, first=5),
        "q": new(R, 2, HD),
        "packed": new(2, 5, 3, 2, HD),
        "pos": torch.tensor([POSITION], dtype=torch.int32),
        "valid": torch.tensor([VALID], dtype=torch.int32),
        "images": new(2, 28, 42, 3),
        "positions": new(2, D),
        "v32": normal(R, D, dtype=torch.float32),
    }


def gelu(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def root_mean_square(x):
    return (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()


def rms(x):
    return x / root_mean_square(x)


def ln(x):
    return rms(x - x.mean(-1, keepdim=True))


def styled(normalised, style):
    return normalised * (1 + style[:, :D]) + style[:, D : 2 * D]


def quantized(x, scale):
    return (x / scale).clamp(-448, 448)


def rope(qkv, table, k, v, position):
    def pairs(x):
        return torch.view_as_complex(x.reshape(R, -1, HD // 2, 2))

    rotated = torch.view_as_real(pairs(qkv) * pairs(table)).flatten(2)
    k, v = k.clone(), v.clone()
    k[position : position + R, 0], v[position : position + R, 0] = rotated[:, 2], qkv[:, 3 * HD :]
    return rotated[:, :2], {"k": k, "v": v}


def attend(q, k, v, scale):
    heads = [(scale * q[:, head] @ k[:, head].T).softmax(1) @ v[:, head] for head in range(q.shape[1])]
    return torch.stack(heads, 1)


def patches(images):
    corners = [(view, top, left) for view in range(2) for top in (0, 14) for left in (0, 14, 28)]
    return torch.stack([images[view, top : top + 14, left : left + 14].flatten() for view, top, left in corners])


def updating(name, value):
    return value, {name: value}


def formulas(o, h):
    """For each row its results, then the arguments that change. `h` rounds to the 16-bit type."""
    product, style_gate, geglu = o.a8 @ o.B8, o.style[:, 2 * D :], gelu(o.m[:, :D]) * o.m[:, D:]
    total, gated, largest = o.res + o.x, o.res + o.y * o.gate, o.x.abs().max()
    return {
        1: (o.a @ o.B, {}),
        2: (0.5 * product + o.b, {}),
        3: updating("res", 0.5 * product + o.b + o.res),
        4: (gelu(0.5 * product + o.b), {}),
        5: updating("res", 0.5 * o.a8 @ o.B8.T + 2 * o.res),
        6: (o.s * o.sw * product, {}),
        7: updating("x", o.x + o.b),
        8: (ln(o.x) * o.w + o.b, {}),
        9: (quantized(ln(o.x) * o.w + o.b, 1), {}),
        10: (rms(o.x) * o.w, {}),
        11: (quantized(rms(o.x), o.s), {}),
        12: (quantized(rms(total), o.s), {"res": total}),
        13: (quantized(o.x, o.s), o.s, {}),
        14: (quantized(o.x, largest / 448), largest / 448, {}),
        15: updating("x", gelu(o.x)),
        16: updating("x", o.x / (1 + (-o.x).exp())),
        17: (geglu, {}),
        18: (quantized(geglu, o.s), {}),
        19: updating("res", total),
        20: (quantized(styled(rms(o.x), o.style), o.s), style_gate, {}),
        21: (quantized(styled(h(gated) / root_mean_square(gated), o.style), o.s), style_gate, {"res": gated}),
        22: updating("res", gated),
        23: (styled(rms(o.x), o.style), style_gate, {}),
        24: rope(o.qkv, o.table, o.k, o.v, 0),
        25: rope(o.qkv, o.table, o.k, o.v, POSITION),
        26: (attend(o.q, o.k[:VALID].expand(-1, 2, -1), o.v[:VALID].expand(-1, 2, -1), 0.25), {}),
        27: (torch.stack([attend(*member.unbind(1), HD**-0.5) for member in o.packed]), {}),
        28: (patches(o.images), {}),
        29: updating("x", o.x + o.b + o.positions[[0, 1, 0]]),
        30: updating("res", o.res + h(o.x + o.b)),
        31: updating("res", o.a @ o.B + 2 * o.res),
        32: (o.a @ o.B, {}),
        33: updating("x", o.x + h(h(o.v32 + o.b) * h(torch.tensor(-0.1)))),
    }


def result_type(row, dtype):
    return E4M3 if row in (9, 11, 12, 13, 14, 18, 20, 21) else torch.float32 if row == 32 else dtype


def test_the_table_has_every_row():
    assert list(CALLS) == list(range(1, 34))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=type_name)
@pytest.mark.parametrize("row", CALLS)
def test_a_row_gives_its_formula(any_device, require_type, row, dtype):
    require_type(E4M3 if "8" in CALLS[row] else dtype)
    before = operands(dtype)
    wide = {name: x.double() for name, x in before.items()}
    *expected, changed = formulas(type("Operands", (), wide), lambda x: x.to(dtype).double())[row]
    after = {name: x.to(any_device, copy=True) for name, x in before.items()}
    names = {"nn": nn, "linear": trilith.linear, "matmul": trilith.matmul, "torch": torch, "fp8": E4M3, "half": dtype}

    results = eval(CALLS[row], names | after)
    results = results if isinstance(results, tuple) else (results,)
    assert results[0].dtype == result_type(row, dtype)
    for result, exact in zip(results, expected, strict=True):
        assert_near(result, exact, slack=torch.finfo(dtype).eps if row in (26, 27) else 1e-4 if row < 7 else 4e-6)
    for name, x in after.items():
        if name in changed:
            assert_near(x, changed[name], slack=1e-4 if row < 7 else 4e-6)
        else:
            assert torch.equal(x.cpu().double(), wide[name]), name


def test_the_page_s_example_runs():
    (example,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    names = {}
    exec(example.replace('"cuda"', '"cpu"'), names)
    assert names["mixed"].shape == (10, 8, 256)
    assert names["mixed"].isfinite().all()
