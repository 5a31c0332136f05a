"""Whether a call's matrix spans ranks. Only if it has a DTensor is the rest of this package imported, with DTensor."""

from typing import TYPE_CHECKING, Any

from torch.compiler import is_compiling

from trilith._torch.internals import count_transforms
from trilith._torch.library import has_dtensor

if TYPE_CHECKING:
    from trilith._distributed.matrix import CutMatrix


def is_cut(matrix: Any) -> bool:
    """Whether the ranks work on it together. Any other DTensor goes to the operators, as all do under a transform."""
    if is_compiling() or not has_dtensor([matrix]) or count_transforms()[0]:
        return False
    from trilith._torch.dtensor import cutting_axis

    return cutting_axis(matrix) is not None


def cut_matrix(function: str, matrix: Any, /, **arguments: Any) -> "CutMatrix | None":
    """None unless `matrix`, which is among the arguments, is cut. Then the ranks have agreed on all of them.

    It comes before a function's checks, so that those raise on every rank or on none.
    """
    if not is_cut(matrix):
        return None
    from trilith._distributed.matrix import CutMatrix

    return CutMatrix(function, matrix, arguments)
