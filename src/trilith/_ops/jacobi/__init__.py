"""Eigenvalues and singular values of small matrices, by two-sided Jacobi rotations."""
