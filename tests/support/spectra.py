"""Eigenvectors and singular vectors in a form that can be compared, although their signs are free."""


def with_settled_signs(function, results):
    """Each vector's largest entry becomes positive; in the SVD, that of the left one. Other results are left alone."""
    name = function.removeprefix("linalg.").removesuffix("_ex")
    if name not in ("eigh", "svd") or not results:
        return results
    if name == "eigh":
        values, vectors, *info = results
        return [values, vectors * _signs(vectors), *info]
    u, values, vh, *info = results
    return [u * _signs(u), values, vh * _signs(u).mT, *info]


def _signs(columns):
    if not columns.numel():
        return columns.new_ones(1, 1)
    return columns.detach().take_along_dim(columns.detach().abs().argmax(-2, keepdim=True), -2).sign()
