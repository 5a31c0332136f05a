"""Reduction to tridiagonal or bidiagonal form in two stages, by way of a band."""
