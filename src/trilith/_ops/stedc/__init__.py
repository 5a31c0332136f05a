"""Divide and conquer, for tridiagonal and bidiagonal matrices: LAPACK's stedc and bdsdc."""
