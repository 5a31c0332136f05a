"""The QR factorisation by Householder reflectors, and what applies them."""
