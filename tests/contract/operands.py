"""FP32 operands for products. Few of their sums overflow."""

from typing import NamedTuple

from contract.draws import in_layout
from contract.ranges import matrix, rounded, shrinking, units


class Form(NamedTuple):
    batch: tuple[int, ...]
    m: int
    n: int
    k: int
    a_layout: str
    b_layout: str

    def laid_out(self, a, b):
        return in_layout(a, self.a_layout), in_layout(b, self.b_layout)


# Few, since on a GPU each can cost a compilation.
SMALL_FORMS = [
    Form((), 96, 64, 128, "rows", "columns"),
    Form((), 129, 63, 97, "columns", "rows"),
    Form((2,), 33, 65, 130, "rows", "rows"),
    Form((3,), 17, 15, 31, "strided", "columns"),
]
LARGE_FORMS = [
    Form((), 1024, 1024, 1024, "rows", "columns"),
    Form((), 1153, 1023, 2081, "columns", "rows"),
    Form((3,), 640, 768, 1040, "rows", "rows"),
    Form((2,), 129, 15, 4099, "strided", "columns"),
]
THIN_FORMS = [
    Form((300,), 7, 5, 6, "rows", "columns"),
    Form((40,), 16, 16, 16, "columns", "strided"),
    Form((2,), 67, 1, 301, "rows", "rows"),
    Form((), 1, 3, 9001, "strided", "columns"),
]


def form(draw):
    return draw.choose("form", LARGE_FORMS if draw.on_gpu else SMALL_FORMS)


def pair(draw, batch, m, n, k):
    a, b = matrix(draw, "a", (*batch, m, k)), matrix(draw, "b", (*batch, k, n))
    depth = units(draw, "depth", k, chance=0.3)  # one operand is large where the other is small
    a = rounded(a * depth.mT)
    return a, partner(draw, a, b / depth)


def partner(draw, a, b):
    """`b`, with the columns shrunk whose sums with `a` would overflow."""
    b = rounded(b).double()
    if not draw.sometimes("overflow", 0.05):
        b = b * shrinking((a.double().abs() @ b.abs()).amax(-2, keepdim=True))
    return rounded(b)


def gram_operand(draw, batch, m, k):
    a = matrix(draw, "a", (*batch, m, k))
    return rounded(a * shrinking(a.norm(dim=-1, keepdim=True), 2.0**61))


def addend(draw, a, b):
    """Of the size of `a @ b`, or so that the two cancel, or unrelated."""
    product = a.double() @ b.double()
    kind = draw.choose("addend", ("alike", "cancelling", "unrelated"))
    if kind == "unrelated":
        return rounded(matrix(draw, "c", product.shape) / 64)
    return rounded(product * (draw.normal(*product.shape) if kind == "alike" else -1))
