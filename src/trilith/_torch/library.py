"""An operation as PyTorch's dispatcher, autograd, vmap, compiler and DTensor know it."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from trilith._errors import UnsupportedArgumentError
from trilith._torch.autograd import Derivatives, function_of
from trilith._torch.internals import below_autograd, count_transforms, is_watched, keep_in_order, without_proxy_mode

OPERATORS: dict[str, "Operator"] = {}
"""For the compiler, whose graphs can hold an operator's name but not the operator."""

_library = torch.library.Library("trilith", "DEF")


class Operator:
    """Registers `torch.ops.trilith.<name>`. The arguments are those of `Operation`."""

    def __init__(
        self,
        name: str,
        schema: str,
        compute: Callable[..., Any],
        allocate: Callable[..., Any],
        derivatives: Derivatives | None,
        is_batched: bool,
        is_a_check: bool,
    ) -> None:
        OPERATORS[name] = self
        self._name, self._allocate, self._is_batched, self._is_a_check = name, allocate, is_batched, is_a_check
        self._keep = derivatives.keep if derivatives else None
        declarations, _, self._returns = schema.removeprefix("(").partition(") -> ")
        kinds = {name: kind for kind, name in (each.partition("=")[0].split() for each in declarations.split(", "))}
        self.parameters = list(kinds)
        self.written = [parameter for parameter, kind in kinds.items() if "!" in kind]
        self._takes_tensors = [kind.startswith("Tensor") for kind in kinds.values()]

        full_name, tag = f"trilith::{name}", torch.Tag.pt2_compliant_tag
        if is_a_check:
            _library.define(name + schema, alias_analysis="CONSERVATIVE", tags=(tag, torch.Tag.cudagraph_unsafe))
            if keep_in_order:
                keep_in_order(_library, full_name)
            else:
                allocate = keep_in_order  # which raises, where the compiler would otherwise drop the check
        else:
            _library.define(name + schema, tags=(tag,))
        self._op = getattr(torch.ops.trilith, name)
        # `register_autograd` would make forward derivatives zero.
        self._function = derivatives and function_of(name, derivatives, self._below_autograd, self._with_batch_first)
        _library.impl(name, compute, "CompositeExplicitAutograd")
        _library.impl(name, self._autograd_kernel, "Autograd")
        torch.library.register_fake(full_name, allocate, lib=_library)
        torch.library.register_vmap(full_name, self._add_an_axis if is_batched else self._each_member, lib=_library)

    def as_declared(self, results: list[Tensor]) -> Any:
        """As the schema returns them."""
        if self._returns == "Tensor":
            return results[0]
        return results if self._returns == "Tensor[]" else tuple(results) or None

    def dispatch(self, *arguments: Any) -> Any:
        """Run the operator where autograd, transforms, modes and tensor subclasses can see it."""
        if has_dtensor(arguments):
            if not self._is_batched:
                raise UnsupportedArgumentError("an argument is a DTensor, but this function needs its to_local()")
            from trilith._torch.dtensor import run_on_shards

            return run_on_shards(self.dispatch, arguments, None if self._is_a_check else self._allocate, self._keep)
        arguments = tuple(
            _as_tensor(x, arguments[0]) if takes_tensor and isinstance(x, (float, torch.SymFloat)) else x
            for x, takes_tensor in zip(arguments, self._takes_tensors, strict=False)
        )
        transforms, forward_transforms = count_transforms()
        if forward_transforms > 1:
            # PyTorch does not differentiate a Function's jvp forward again: the result would be zero.
            raise UnsupportedArgumentError(
                f"{self._name} has no forward-over-forward derivative; use jacfwd over jacrev, as hessian does"
            )
        return self._function.apply(*arguments) if self._function and transforms else self._op(*arguments)

    def _below_autograd(self, *arguments: Any) -> Any:
        with below_autograd():
            return self._op(*arguments)

    def _autograd_kernel(self, *arguments: Any) -> Any:
        # Looking for a tangent makes a view. Were that traced, Inductor would reject an operator that writes.
        with without_proxy_mode() if is_watched() else contextlib.nullcontext():
            is_followed = any(_wants_derivative(argument) for argument in arguments if isinstance(argument, Tensor))
        if not is_followed:
            return self._below_autograd(*arguments)
        if self._function is None:
            raise UnsupportedArgumentError(
                "a derivative is wanted, but this function has none; call it under torch.no_grad(), or detach"
            )
        return self._function.apply(*arguments)

    def _with_batch_first(self, _: Any, in_dims: Sequence[int | None], *arguments: Any) -> tuple[Any, int]:
        """For derivatives. With `_add_an_axis` they would store a shared matrix's gradient once for each member."""
        return self.dispatch(*_aligned(in_dims, arguments)), 0

    def _add_an_axis(self, info: Any, in_dims: Sequence[int | None], *arguments: Any) -> tuple[Any, int | None]:
        aligned = _aligned(in_dims, arguments)
        results = self._op(*(x.expand(info.batch_size, *x.shape[1:]) if isinstance(x, Tensor) else x for x in aligned))
        return results, None if results is None else 0

    def _each_member(self, info: Any, in_dims: Sequence[int | None], *arguments: Any) -> tuple[list[Tensor], int]:
        if self.written:
            raise UnsupportedArgumentError(f"{self._name} cannot be under vmap; give its arguments a leading axis")
        pairs = list(zip(arguments, in_dims, strict=True))
        members = [
            self.dispatch(*(x if axis is None else x.select(axis, index) for x, axis in pairs))
            for index in range(info.batch_size)
        ]
        if not members:
            blank = [x if axis is None else x.new_empty(x.shape[:axis] + x.shape[axis + 1 :]) for x, axis in pairs]
            return [result.new_empty(0, *result.shape) for result in self._allocate(*blank)], 0
        return [torch.stack(results) for results in zip(*members, strict=True)], 0


def on_own_shards(function: Callable[..., Any], *matrices: Tensor, kept: Sequence[Tensor] = ()) -> Any:
    """Call a function of batches of matrices. Given DTensors, each rank calls it on its own, as for an operator.

    `kept` are those that its derivatives read.
    """
    if is_compiling() or not has_dtensor(matrices):
        return function(*matrices)
    from trilith._torch.dtensor import run_on_shards

    return run_on_shards(function, matrices, function, lambda *_: kept)


def _aligned(in_dims: Sequence[int | None], arguments: Sequence[Any]) -> list[Any]:
    """Views of one rank, with vmap's axis in front. It has size 1 in the tensors that lack it."""
    pairs = list(zip(arguments, in_dims, strict=True))
    rank = max(x.ndim - (dim is not None) for x, dim in pairs if isinstance(x, Tensor))

    def aligned(x: Tensor, dim: int | None) -> Tensor:
        x = x[None] if dim is None else x.movedim(dim, 0)
        return x[(slice(None), *[None] * (rank + 1 - x.ndim))]

    return [aligned(x, dim) if isinstance(x, Tensor) else x for x, dim in pairs]


def has_dtensor(arguments: Sequence[Any]) -> bool:
    """Without importing DTensor, which is slow: a program that has one has imported it already."""
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    return dtensor is not None and any(isinstance(argument, dtensor) for argument in arguments)


def _as_tensor(number: Any, beside: Tensor) -> Tensor:
    return torch.full((), number, dtype=torch.float64, device=beside.device)


def _wants_derivative(tensor: Tensor) -> bool:
    """Whether reverse or forward mode is following a tensor. Compiled code does not tell Python the forward level."""
    followed_forward = forward_ad.unpack_dual(tensor, level=0).tangent is not None
    return followed_forward or (tensor.requires_grad and torch.is_grad_enabled())
