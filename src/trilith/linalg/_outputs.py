"""`out=` for functions that have several results, or are made of several operations."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from trilith._errors import ArgumentTypeError
from trilith._tensor.checks import Array
from trilith._tensor.outputs import Output, as_output, copy_into
from trilith._torch.call_cache import note
from trilith._torch.operation import Result, check_apart


def named_outputs(out: Any, results: Sequence[str]) -> dict[str, tuple[str, Array]]:
    """As `Operation.into` takes them: by its result's name, each with its own name and its array."""
    if out is None:
        return {}
    if len(results) == 1:
        return {results[0]: ("out", out)}
    if not isinstance(out, (tuple, list)) or len(out) != len(results):
        needed = {2: "a pair", 3: "a triple"}.get(len(results), "a tuple")
        raise ArgumentTypeError(f"out is a {type(out).__name__}, but {needed} ({', '.join(results)}) is needed")
    return {name: (f"out[{place}]", out[place]) for place, name in enumerate(results)}


def result_layouts(a: Tensor, name: str, shape: Sequence[int], has_info: bool) -> dict[str, Result]:
    """Of one result that comes of factoring `a`, and perhaps of info."""
    return {name: Result(shape, a.dtype)} | ({"info": Result(a.shape[:-2], torch.int32)} if has_info else {})


def checked_outputs(out: Any, results: Mapping[str, Result], **inputs: Tensor) -> list[Output]:
    """Those that the caller gave, if any. An output may be exactly an input."""
    if out is None:
        return []
    device = next(iter(inputs.values())).device
    outputs = [
        as_output(label, array, results[name].shape, results[name].dtype, device)
        for name, (label, array) in named_outputs(out, list(results)).items()
    ]
    check_apart(outputs, {}, inputs)
    return outputs


def delivered(outputs: Sequence[Output], *results: Tensor) -> Sequence[Tensor]:
    """The results, copied to the outputs if there are any."""
    if not outputs:
        return results
    note(None)
    for output, result in zip(outputs, results, strict=True):
        copy_into(output, result)
    return [output.tensor for output in outputs]
