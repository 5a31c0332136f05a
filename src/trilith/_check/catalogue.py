"""Every case, by family. A test requires that together they reach every kernel."""

from trilith._check import factors, lu, products, qr, spectra, transformer

FAMILIES = {
    "Cholesky": factors.CHOLESKY,
    "solves": factors.SOLVES,
    "LU": lu.CASES,
    "QR": qr.CASES,
    "spectra": spectra.CASES,
    "products": products.PRODUCTS,
    "level 3": products.LEVEL_3,
    "rows": transformer.ROWS,
    "attention": transformer.ATTENTION,
    "pi0.5": transformer.EXPERT,
}
