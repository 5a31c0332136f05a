"""Updates and downdates of a Cholesky factor: LINPACK's chud and chdd."""
