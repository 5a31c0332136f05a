import re
from pathlib import Path

import pytest
import torch

from trilith import blas

PAGE = (Path(__file__).parents[2] / "docs/blas.md").read_text()
ROWS = re.findall(r"^\| `(.+?)` \| `(.+?)` \| `(.+?)` \|$", PAGE, re.MULTILINE)


def test_the_table_has_every_routine():
    assert {re.match(r"blas\.(\w+)", call)[1] for _, call, _ in ROWS} == set(blas.__all__)


@pytest.mark.parametrize(("call", "formula"), [row[1:] for row in ROWS], ids=[row[0] for row in ROWS])
def test_each_row_on_column_major_matrices(any_device, call, formula):
    identity = torch.eye(5, dtype=torch.float64, device=any_device)
    a, b, c = ((torch.rand(5, 7).to(identity) + 1)[:, :5].mT for _ in range(3))
    names = {"A": a, "B": b, "C": c, "L": a.tril(), "U": a.triu(), "S": a.tril() + a.tril(-1).mT, "I": identity}
    expected = eval(formula, names)
    torch.testing.assert_close(eval(call, names | {"blas": blas, "torch": torch}), expected)
