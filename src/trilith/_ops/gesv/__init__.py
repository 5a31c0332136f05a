"""Solves that factor their matrix and keep no factors: LAPACK's gesv and posv, and their refining forms."""
