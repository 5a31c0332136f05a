"""A problem's operands and epilogue as the CUDA kernels take them. kernels/epilogue.cuh is the other side."""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

from trilith._jit.arguments import Count, Fixed, Number
from trilith._kernels.launches import C_TYPES
from trilith._ops.gemm.kernels.product import Problem
from trilith._ops.gemm.product import TERMS
from trilith._tensor.dtypes import sum_type
from trilith._tensor.folding import Matrices

_TERM_TYPES = [(name, Annotated[Any, name.upper()]) for name in (*TERMS, "out")]
CudaEpilogue = NamedTuple("CudaEpilogue", _TERM_TYPES)  # type: ignore[misc]
"""A term's C type is a define, since that depends on how it is given."""


def epilogue_of(
    problem: Problem, axes: int, is_dense: Callable[[Matrices], bool] = lambda _: False
) -> tuple[CudaEpilogue, dict[str, int | str]]:
    """Its record, and the defines that epilogue.cuh needs."""
    terms = {name: getattr(problem.epilogue, name) for name in TERMS} | {"out": problem.out}
    defines: dict[str, int | str] = {
        "SCALAR": C_TYPES[sum_type(problem.a.data.dtype)],
        "BATCH_AXES": axes,
        "IS_LISTED": int(any(each.offsets for each in (problem.a, problem.b, problem.out))),
        "ACTIVATION": problem.epilogue.activation or "none",
        **{name.upper(): _type_of(term, is_dense) for name, term in terms.items()},
    }
    return CudaEpilogue(**{name: fields_of(term, axes) for name, term in terms.items()}), defines


def fields_of(term: Matrices, axes: int) -> tuple[Any, ...]:
    """Those of an `Absent`, a `Number` or a `MatrixTerm`."""
    if term.data is None or isinstance(term.data, Number):
        return (term.data or 0,)
    fields = term.data, term.row_stride, term.column_stride, term.offsets, term.offset_unit, *term.batch_strides
    return *map(value_of, fields), *[0] * (axes - len(term.batch_strides))


def value_of(field: Any) -> Any:
    """Without what only Triton's compiler is told."""
    return field.value if isinstance(field, Count | Fixed) else field or 0


def _type_of(term: Matrices, is_dense: Callable[[Matrices], bool]) -> str:
    if term.data is None:
        return "Absent"
    if isinstance(term.data, Number):
        return "Number"
    return f"MatrixTerm<{C_TYPES[term.data.dtype]}, {int(is_dense(term))}>"
