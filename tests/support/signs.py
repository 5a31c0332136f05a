"""Eigenvectors and singular vectors in a form that can be compared, although their signs are free."""


def with_settled_signs(function, results):
    """Each vector's largest entry becomes positive; in the SVD, that of the left one. Other results are left alone.

    Vectors are also divided by their number: among n values some gap is at most 1/n of the norm, so they err n times
    as much as the matrix does, in LAPACK too.
    """
    name = function.removesuffix("_ex")
    if name not in ("eigh", "svd") or not results:
        return results
    if name == "eigh":
        values, vectors, *info = results
        return [values, vectors * _weights(vectors), *info]
    u, values, vh, *info = results
    return [u * _weights(u), values, vh * _weights(u).mT, *info]


def _weights(columns):
    if not columns.numel():
        return columns.new_ones(1, 1)
    largest = columns.detach().take_along_dim(columns.detach().abs().argmax(-2, keepdim=True), -2)
    return largest.sign() / columns.shape[-1]
