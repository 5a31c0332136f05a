from fractions import Fraction

import numpy as np
import pytest
import torch
from support.matrices import damped_gram, with_scaled_rows

from trilith._bench import accuracy


def rational_backward_error(a, factor):
    a, factor = (np.vectorize(Fraction)(matrix.double().numpy()) for matrix in (a, factor))
    return float(((factor @ factor.T - a) ** 2).sum() / (a**2).sum()) ** 0.5


@pytest.mark.parametrize("panel_elements", [100, 10_000])
def test_backward_errors_match_exact_arithmetic(monkeypatch, dtype, panel_elements):
    monkeypatch.setattr(accuracy, "_MIN_PANEL_ELEMENTS", panel_elements)
    huge = torch.finfo(dtype).max / 100
    a = torch.stack([damped_gram(n=17) * huge, damped_gram(n=17) / huge**0.9, with_scaled_rows(damped_gram(n=17), 9)])
    a = (a + a.mT).to(dtype)
    factor = torch.linalg.cholesky(a)
    expected = pytest.approx([*map(rational_backward_error, a, factor)], rel=1e-4, abs=0)

    a += torch.full_like(a, torch.nan).triu(1)
    assert accuracy.backward_errors(a, factor).tolist() == expected
    assert accuracy.backward_errors(a.mT, factor.mT, upper=True).tolist() == expected


@pytest.mark.parametrize("panel_elements", [100, 10_000])
def test_residual_ratios_match_their_definition(monkeypatch, panel_elements):
    monkeypatch.setattr(accuracy, "_MIN_PANEL_ELEMENTS", panel_elements)
    a = damped_gram(3, n=17).float()
    factor = torch.linalg.cholesky(a).half().float()
    residual, norm = (torch.linalg.matrix_norm(x, 1) for x in (factor.double() @ factor.mT.double() - a, a.double()))
    torch.testing.assert_close(accuracy.residual_ratios(a, factor), residual / norm / (17 * 2.0**-23))
