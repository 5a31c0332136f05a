import re
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import scipy.io
import scipy.linalg
import torch

A = np.array([[0.0, 2, 1], [1, 0, 4], [3, 1, 0]])
X = np.array([[1.0, -2], [2, 0], [3, 5]])
SKEW = np.array([[0.0, -3], [3, 0]])
GROWING = np.c_[np.eye(70, 69) - np.tri(70, 69, -1), np.ones(70)]


def solving(command, a, b, options=""):
    """Arrays go into .npy files, and text into Matrix Market's."""
    names = []
    for name, content in (("A", a), ("B", b)):
        names.append(f"{name}.mtx" if isinstance(content, str) else f"{name}.npy")
        if isinstance(content, str):
            Path(names[-1]).write_text(f"%%MatrixMarket matrix {content}")
        else:
            np.save(names[-1], content)
    return command(f"solve {' '.join(names)} {options or '-o X.npy'}")


def error_in(run, kind):
    return float(re.search(rf"{kind} error +(\S+)", run.output)[1])


SYSTEMS = {
    "columns": (A, A @ X, X),
    "least squares": (A[:, :2], X, np.linalg.pinv(A[:, :2]) @ X),
    "the shortest solution": (A[:2], X[:2, 0], np.linalg.pinv(A[:2]) @ X[:2, 0]),
    "dependent columns": (np.ones((3, 2)), X, np.linalg.pinv(np.ones((3, 2))) @ X),
    "a rectangle of zeros": (np.zeros((3, 2)), X, np.zeros((2, 2))),
    "least squares for a batch": (A[:, :2], np.stack([X, 0 * X]), np.linalg.pinv(A[:, :2]) @ np.stack([X, 0 * X])),
    "a vector": (A, A @ X[:, 0], X[:, 0]),
    "integers": (A.astype("i4"), (A @ X).astype("i2"), X),
    "float32": (A.astype("f4"), (A @ X).astype("f2"), X.astype("f4")),
    "the wider of two types": (A.astype("f4"), A @ X, X),
    "a side of zeros": (A, 0 * X, 0 * X),
    "no sides": (A, X[:, :0], X[:, :0]),
    "order zero": (A[:0, :0], X[:0], X[:0]),
    "one matrix for a batch": (A, np.stack([A @ X, -A @ X]), np.stack([X, -X])),
    "one vector for a batch": (np.stack([A, -A]), A @ X[:, 0], np.stack([X[:, 0], -X[:, 0]])),
    "one column for a batch of three": (np.stack([A[:1, 1:2]] * 3), np.ones(1), np.full((3, 1), 0.5)),
    "a vector for each matrix": (np.stack([A, A]), (A @ X).T, X.T),
    "equations in mixed units": (A * [[1e-100], [1], [1e100]], A @ X * [[1e-100], [1], [1e100]], X),
    "near overflow": (np.eye(2), np.array([1e308, 1]), [1e308, 1]),
    "two batches that cross": (
        np.stack([A, 2 * A])[:, None],
        np.stack([A @ X, -A @ X, 0 * X]),
        np.multiply.outer([[1, -1, 0], [0.5, -0.5, 0]], X),
    ),
    "a dense rectangle": (A, "array real general\n3 2\n7\n13\n5\n5\n18\n-6\n", X),
    "a sparse rectangle": (np.eye(3), "coordinate real general\n3 2 2\n3 1 4\n1 2 5\n", [[0.0, 5], [0, 0], [4, 0]]),
    "a triangle stays one": ("coordinate real general\n2 2 3\n1 1 1\n2 1 2\n2 2 1\n", np.ones(2), [1.0, -1]),
    "skew-symmetric": ("array real skew-symmetric\n2 2\n3\n", SKEW, np.eye(2)),
    "skew-symmetric, from above": ("coordinate real skew-symmetric\n2 2 1\n1 2 -3\n", SKEW, np.eye(2)),
}


@pytest.mark.parametrize("name", SYSTEMS)
def test_systems_as_users_store_them(command, name):
    a, b, expected = SYSTEMS[name]
    assert solving(command, a, b).status == 0
    np.testing.assert_allclose(np.load("X.npy"), expected, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("a", "line"),
    [
        (A[:, :2], "2 of 2"),
        (np.stack([A[:, :2], np.ones((3, 2))]), "1 of 2, for matrix \\[1\\]"),
        (np.ones((3, 2), "f4"), "1 of 2 in float32 .*--dtype float64\\)"),
    ],
    ids=["full", "in a batch", "float32"],
)
def test_least_squares_report_the_rank(command, a, line):
    assert re.search(f"^rank +{line}$", solving(command, a, X[:, 0].astype("f4")).output, re.MULTILINE)


REFUSED = {
    "no matrix": (A[0], X, "A.npy: its shape is \\(3,\\), but a matrix"),
    "one unknown that underflows": ((A[:, :2] * [1e30, 1]).astype("f4"), (X * 1e-20).astype("f4"), "beyond the range"),
    "least squares that overflow": (A[:, :2] * 1e-200, X * 1e200, "the solution is beyond the range of float64"),
    "least squares that underflow": (A[:, :2] * 1e200, X * 1e-200, "the solution is beyond the range of float64"),
    "other rows": (A, X.T, "B.npy: its shape is \\(2, 3\\), but A needs a vector of 3 entries, or columns of 3 rows"),
    "a number": (A, np.float64(1), "B.npy: its shape is \\(\\)"),
    "other batches": (np.stack([A] * 2), np.stack([X] * 3), "must broadcast with \\(2,\\)"),
    "NaN": (A, np.array([1, np.nan, 1]), "B.npy: the vector is not finite: entry \\[1\\] is nan"),
    "singular": (np.stack([A, np.ones((3, 3))]), X, "matrix \\[1\\] is singular: its pivot number 2 is zero$"),
    "singular but for rounding": (np.arange(1, 10).reshape(3, 3) / 10, np.array([1.0, 0, 0]), "matrix is singular"),
    "no digit left": (scipy.linalg.hilbert(8).astype("f4"), np.ones(8, "f4"), "working precision.*--dtype float64"),
    "overflow": (A * 1e-200, X * 1e200, "the solution is beyond the range of float64"),
    "underflow": (A * 1e200, X * 1e-200, "the solution is beyond the range of float64"),
    "subnormal": (A.astype("f4"), np.array([1e-45, 0, 3e-45], "f4"), "beyond the range of float32"),
    "growth": (GROWING, np.cos(np.arange(70)), "LU is unstable for the matrix"),
    "a column too many": (A, "coordinate real general\n3 1 1\n1 2 5\n", "line 3: .* from 1 to \\(3, 1\\)"),
    "a symmetric rectangle": (A, "array real symmetric\n3 1\n1\n2\n3\n", "one triangle of a square matrix"),
    "a skew diagonal": ("coordinate real skew-symmetric\n2 2 1\n1 1 3\n", SKEW, "line 3: .* on the diagonal"),
    "too large": (A, "coordinate real general\n3 1000000000000 0\n", "does not fit in the memory"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_has_no_solution_gets_one_line_and_leaves_the_earlier_file(command, name):
    a, b, cause = REFUSED[name]
    Path("X.npy").write_text("earlier work")
    run = solving(command, a, b)
    assert (run.status, len(run.remarks)) == (1, 1)
    assert re.search(cause, run.remarks[0])
    assert Path("X.npy").read_text() == "earlier work"


@pytest.mark.parametrize("columns", [2, 3], ids=["least squares", "LU"])
@pytest.mark.parametrize(
    ("a", "b", "cause"),
    [
        (A * [1e-60, 1, 1], X, "A.npy: the matrix has a column too small for float32: entry [1, 0] is 1e-60"),
        (A * 1e-30, X * [1, 1e-44], "B.npy: the matrix has a column too small for float32: entry [0, 1] is -2e-44"),
        (A * 1e-30, X[:, 0] * 1e-50, "B.npy: the vector is too small for float32: entry [0] is 1e-50"),
        (np.stack([A, A]), X.T * [[1], [1e-50]], "B.npy: the matrix has a row too small for float32: entry [1, 0]"),
    ],
    ids=["of A", "of B", "a vector", "one of several vectors"],
)
def test_a_column_that_float32_would_lose_is_refused(command, a, b, cause, columns):
    run = solving(command, a[..., :columns], b, "-o X.npy --dtype float32")
    assert run.status == 1
    assert cause in run.remarks[0]


def test_entries_that_underflow_beside_larger_ones_do_not_matter(command):
    a = A[:, :2] + 1e-60
    assert solving(command, a, a @ X[:2] * [1, 0], "-o X.npy --dtype float32").status == 0
    np.testing.assert_allclose(np.load("X.npy"), X[:2] * [1, 0], atol=1e-5)


@pytest.mark.parametrize("output", ["A.npy", "B.npy"])
def test_neither_input_is_overwritten(command, output):
    assert "it is the input" in solving(command, A, X, f"-o {output}").remarks[0]


@pytest.mark.parametrize("n", [2, 4, 6, 9])
def test_the_estimate_is_near_the_true_error(command, n):
    a = np.round(scipy.linalg.hilbert(n) * 2**40)
    run = solving(command, a, a.sum(1))
    assert error_in(run, "backward") < 1e-15
    assert np.abs(np.load("X.npy") - 1).max() <= error_in(run, "estimated") <= 1e-14 * np.linalg.cond(a)


def test_both_in_one_file_and_a_vector_written_as_a_column(command):
    safetensors.torch.save_file({"a": torch.tensor(A), "b": torch.tensor(A @ X[:, 0])}, "both.safetensors")
    line = "solve both.safetensors both.safetensors -o X.mtx --dtype float32 --a-key a"
    assert "choose with --b-key among 'a', 'b'" in command(line).remarks[0]
    assert "3, float32" in command(f"{line} --b-key b").output
    np.testing.assert_allclose(scipy.io.mmread("X.mtx"), X[:, :1], atol=1e-6)


def test_a_matrix_that_a_batch_shares_is_not_copied_for_each_member(capped_command):
    np.save("A.npy", 2 * np.eye(300))
    np.save("B.npy", np.ones((2000, 300, 1)))
    assert capped_command("solve A.npy B.npy -o X.npy --device cpu", 2**29).status == 0
    assert (np.load("X.npy") == 0.5).all()


def test_through_the_kernels(command, device):
    a, x = np.random.default_rng(0).normal(size=(2, 50, 50))
    assert solving(command, a, a @ x, f"-o X.npy --device {device}").status == 0
    np.testing.assert_allclose(np.load("X.npy"), x, atol=1e-10)
