"""Results that go into the caller's own tensors."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trilith._runtime.errors import ArgumentError
from trilith._runtime.layouts import overlap, overlaps_itself, same_view
from trilith._runtime.operands import Array, as_writable
from trilith._runtime.operators import Operator, is_plain_call


class Output(NamedTuple):
    """A tensor that is fit to take a result."""

    name: str
    tensor: Tensor
    shape: Sequence[int]
    """The result's. As in PyTorch, an empty tensor is resized to it."""


def as_output(name: str, value: Array, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Output:
    """Require the result's type, device and shape."""
    out = as_writable(name, value)
    if out.dtype != dtype:
        raise ArgumentError(f"{name} is {out.dtype}, but the result is {dtype}")
    if out.device != device:
        raise ArgumentError(f"{name} is on {out.device}, but the result is on {device}")
    if out.shape != shape and out.numel() != 0:
        raise ArgumentError(f"{name} has shape {tuple(out.shape)}, but the result has shape {tuple(shape)}")
    return Output(name, out, shape)


def run_into(
    outputs: Sequence[Output],
    operator: Operator,
    arguments: Sequence[Any],
    *,
    apart_from: Mapping[str, Any],
    may_replace: Mapping[str, Any],
) -> None:
    """Run an operator, with `outputs` for its results.

    No output may overlap an input that the two mappings name, except by being exactly one of `may_replace`.
    """
    tensors = [output.tensor for output in outputs]
    if torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in (*tensors, *arguments)):
        raise ArgumentError(f"a derivative is wanted, but a call that writes to {outputs[0].name} has none")
    if is_plain_call(*tensors, *arguments):
        taken = dict(apart_from)
        for output in outputs:
            inputs = {name: x for name, x in may_replace.items() if isinstance(x, Tensor)}
            _check_memory(output, taken | {name: x for name, x in inputs.items() if not same_view(output.tensor, x)})
            taken[output.name] = output.tensor
        if operator.fill and all(output.tensor.shape == output.shape for output in outputs):
            torch.autograd.graph.increment_version(tensors)
            operator.fill(*tensors, *arguments)
            return
    results = operator(*arguments)
    for out, result in zip(tensors, results if len(tensors) > 1 else [results], strict=True):
        if out.shape != result.shape:
            out.resize_(result.numel()).as_strided_(result.shape, result.stride())
        out.copy_(result)


def _check_memory(output: Output, others: Mapping[str, Any]) -> None:
    name, out, shape = output
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise ArgumentError(f"{name} was made in inference mode, and cannot be written outside it")
    if out.shape != shape and (out._is_view() or not out.untyped_storage().resizable()):
        raise ArgumentError(f"{name} is an empty view, but only a tensor with memory of its own can be resized")
    if overlaps_itself(out):
        raise ArgumentError(f"{name} has strides {out.stride()}, but each element needs an address of its own")
    for other_name, other in others.items():
        if isinstance(other, Tensor) and overlap(out, other):
            raise ArgumentError(f"{name} overlaps {other_name}, but needs memory of its own")
