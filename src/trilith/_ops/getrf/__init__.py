"""LU factorisation with partial pivoting, and its row interchanges."""
