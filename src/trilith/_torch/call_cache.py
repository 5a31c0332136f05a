"""The call cache. A call like an earlier one goes straight to its programs: checks cost more than a small problem.

A function's first call is recorded. It can be repeated if all its work was programs, on views of its arguments and on
results that were allocated for them.
"""

import dataclasses
import functools
import inspect
import itertools
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from math import gcd
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.compiler import is_dynamo_compiling

from trilith._jit import gate, launcher
from trilith._jit.arguments import ALIGNMENT, bits_of
from trilith._jit.program import Program
from trilith._tensor.layouts import bytes_spanned, overlap
from trilith._torch.internals import (
    FORWARD_MODE,
    LEVEL,
    PLAIN_TYPES,
    allocator_for,
    count_modes,
    current_raw_stream,
    guard_for,
    is_plain_call,
    version_of,
    with_versions,
)

Function = TypeVar("Function", bound=Callable[..., Any])

_MAX_KEYS, _MAX_LAYOUTS = 4096, 16
_OPTION_TYPES = (type(None), bool, int, str, torch.dtype, tuple)
_LEAST, _LARGEST = torch.finfo(torch.float32).tiny, torch.finfo(torch.float32).max
_address_of = Tensor.data_ptr


class Access(NamedTuple):
    """A function may write the arrays that it is given for these parameters. All its others it only reads."""

    signature: inspect.Signature
    written: tuple[str, ...]


class Run(NamedTuple):
    """One program of a call that is being recorded."""

    program: Program
    operands: Mapping[str, Tensor | float]
    allocated: Sequence[Tensor]
    written: Sequence[Tensor]
    """The caller's own tensors."""


class _Replay(NamedTuple):
    """Programs pick their values from a list: the tensors' addresses, the floats, the allocations, the derived ones."""

    device: int
    pinned: list[tuple[int, float]]
    """The floats that must be as they were, since no program took them as they are."""
    written: list[int]
    neighbours: list[tuple[int, int, int, int]]
    """Each written tensor and each other, with the distances between which their bytes may overlap."""
    allocations: list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype]]
    derived: list[tuple[int | None, int]]
    """An earlier value plus an offset, or a constant."""
    programs: list[tuple[Program, Callable[[Sequence[int]], tuple[int, ...]]]]
    results: Callable[[list[Tensor]], Any]
    """Picks them from the tensors and the allocations."""


class _Known(NamedTuple):
    matches: Callable[..., bool]
    """`torch.compile`'s own guard: one call compares class, kind, type, device, shape, strides and `requires_grad`."""
    requires_grad: bool
    placement: list[tuple[int, int, int]] | None
    replay: _Replay | None


class _Recording(threading.local):
    runs: list[Run | None] | None = None
    versions: list[tuple[Tensor, int]]
    """Of the arguments before the call, and of each result as its program left it."""


KNOWN: dict[Hashable, tuple[_Known, ...]] = {}

ACCESS: dict[Callable[..., Any], Access] = {}
"""For each public function on arrays. A task graph's check for races reads this."""

_recording = _Recording()


def writes(*parameters: str) -> Callable[[Function], Function]:
    """Mark a public function on arrays, which only reads its other parameters. Its calls are cached."""

    def enter(function: Function) -> Function:
        public = cached(function)
        ACCESS[public] = Access(inspect.signature(function), parameters)
        return public

    return enter


only_reads = writes()


def note(run: Run | None) -> None:
    """Tell the recording of a program; or, with None, of work that a replay would miss."""
    runs = _recording.runs
    if runs is None or (runs and runs[0] is None):
        return
    if run is None:  # no replay will be made, so the call's temporaries need not be kept
        runs[:], _recording.versions[:] = [None], []
    else:
        runs.append(run)
        _recording.versions += with_versions(run.allocated)


def queue(program: Program, device: int, values: tuple[int, ...]) -> None:
    """Run a program on PyTorch's current stream."""
    if gate.is_required and launcher.current.needs_check:
        gate.admit(device)
    address = 0
    if program.workspace_bytes:
        # PyTorch may reuse it once it is dropped, but only for later work on this stream.
        workspace = allocator_for(device)((program.workspace_bytes,), (1,), torch.uint8)
        address = workspace.data_ptr()
    launcher.current.queue(program, device, values, address, current_raw_stream(device) if device >= 0 else 0)


def cached(function: Function) -> Function:  # noqa: C901
    """The function, behind the cache. Its checks may ask of a float only its sign, and whether it is ordinary."""

    def call(*arguments: Any, **keywords: Any) -> Any:  # noqa: C901 (a further frame would show in a call's time)
        # The guard sees all else that could watch a call: it compares the dispatcher's state too.
        if is_dynamo_compiling() or count_modes() or FORWARD_MODE[LEVEL] >= 0 or _recording.runs is not None:
            return function(*arguments, **keywords)
        given, key, tensors, floats = [*arguments, *keywords.values()], [call, launcher.current, *keywords], [], []
        try:
            for value in given:
                kind = type(value)
                if kind in PLAIN_TYPES:
                    tensors.append(value)
                    key.append(value.shape)  # this raises for a nested tensor, on which the guard would abort
                elif kind is float:
                    floats.append(value)
                    key += kind, value > 0 if _LEAST <= abs(value) <= _LARGEST and value != 1 else value.hex()
                elif kind is tuple:
                    given += value
                    key += kind, len(value)
                else:
                    key += kind, value  # 1 equals True, but is refused as a flag
            candidates = KNOWN.get(whole_key := tuple(key), ())
        except (RuntimeError, TypeError):  # also what the checks will convert or refuse
            candidates, tensors = (), []

        for matches, requires_grad, placement, replay in candidates:
            if matches(*tensors):
                values = [*map(_address_of, tensors)]
                is_usual = gcd(ALIGNMENT, *values) == ALIGNMENT and len({*values}) == len(values)
                if placement != (None if is_usual else _placement_of(tensors)):
                    continue
                if replay is None or (requires_grad and torch.is_grad_enabled()):
                    return function(*arguments, **keywords)
                if (results := _replayed(replay, tensors, floats, values)) is not None:
                    return results

        if not (tensors and guard_for and version_of and all(map(_can_be_in_a_key, given)) and is_plain_call(*tensors)):
            return function(*arguments, **keywords)
        known, results = _recorded(functools.partial(function, *arguments, **keywords), tensors, floats)
        if len(KNOWN) >= _MAX_KEYS:
            KNOWN.clear()
        KNOWN[whole_key] = known, *candidates[: _MAX_LAYOUTS - 1]
        return results

    # Dynamo counts its recompilations by code object, so each function gets its own.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return functools.wraps(function)(call)  # type: ignore[return-value]


def _replayed(replay: _Replay, tensors: list[Tensor], floats: list[float], values: list[int]) -> Any:  # noqa: C901
    """The call's results; or None, with nothing done, if the checks must see it."""
    device, pinned, written, neighbours, allocations, derived, programs, results = replay
    if floats:
        if any(floats[index] != value for index, value in pinned):
            return None
        values += map(bits_of, floats)
    if written:
        for one, other, least, most in neighbours:
            if least < values[other] - values[one] < most and overlap(tensors[one], tensors[other]):
                return None
        outputs = [tensors[index] for index in written]
        if any(map(Tensor.is_inference, outputs)) and not torch.is_inference_mode_enabled():
            return None
        increment_version(outputs)
    if allocations:
        allocate = allocator_for(device)
        for layout in allocations:
            tensors.append(tensor := allocate(*layout))
            values.append(tensor.data_ptr())
    for base, offset in derived:
        values.append(offset if base is None else values[base] + offset)
    for program, pick in programs:
        queue(program, device, pick(values))
    return results(tensors)


def _placement_of(tensors: list[Tensor]) -> list[tuple[int, int, int]] | None:
    """Each one's alignment, and the first with its address, and with its identity. None if none of that tells."""
    addresses, objects = [*map(_address_of, tensors)], [*map(id, tensors)]
    if gcd(ALIGNMENT, *addresses) == ALIGNMENT and len({*addresses}) == len(addresses):
        return None
    return [
        (at % ALIGNMENT, addresses.index(at), objects.index(each)) for at, each in zip(addresses, objects, strict=True)
    ]


def _can_be_in_a_key(value: Any) -> bool:
    is_a_record = dataclasses.is_dataclass(value) and not hasattr(value, "__dlpack__")
    return is_a_record or type(value) in (*PLAIN_TYPES, float, *_OPTION_TYPES)


def _recorded(call: Callable[[], Any], tensors: list[Tensor], floats: list[float]) -> tuple[_Known, Any]:
    matches, placement = _guard_of(tensors), _placement_of(tensors)
    runs: list[Run | None] = []
    versions = with_versions(tensors)
    _recording.runs, _recording.versions = runs, versions
    try:
        results = call()
    finally:
        _recording.runs, _recording.versions = None, []
    replay = None if _has_other_writes(runs, versions) else _replay_of(runs, tensors, floats, results)
    return _Known(matches, any(tensor.requires_grad for tensor in tensors), placement, replay), results


def _has_other_writes(runs: list[Run | None], versions: list[tuple[Tensor, int]]) -> bool:
    """Whether an operator of PyTorch's has changed an argument or a result in place. A replay would miss that."""
    ours = Counter(tensor.untyped_storage().data_ptr() for run in runs if run for tensor in run.written)
    return any(version_of(x) > version + ours[x.untyped_storage().data_ptr()] for x, version in versions)


def _guard_of(tensors: list[Tensor]) -> Callable[..., bool]:
    """A guard refuses a tensor that comes twice, so it sees each once. The placement has the rest."""
    places = list({id(tensor): place for place, tensor in enumerate(tensors)}.values())
    guard = guard_for(*map(tensors.__getitem__, places))
    return guard if len(places) == len(tensors) else lambda *given: guard(*map(given.__getitem__, places))


def _replay_of(recorded: list[Run | None], tensors: list[Tensor], floats: list[float], results: Any) -> _Replay | None:
    runs = [run for run in recorded if run]
    if not runs or len(runs) < len(recorded):
        return None
    allocated = [tensor for run in runs for tensor in run.allocated]
    sources = _Sources(tensors, floats, allocated, [x for run in runs for x in run.operands.values()])
    try:
        places = [{name: sources.place_of(run.operands[name]) for name in run.program.names} for run in runs]
        written = sorted({sources.holder_of(tensor) for run in runs for tensor in run.written})
        returned = [
            sources.result_for(x, written) for x in (results if isinstance(results, tuple | list) else [results])
        ]
    except LookupError:
        return None
    return _Replay(
        device=tensors[0].get_device(),
        pinned=[(index, value) for index, value in enumerate(floats) if index not in sources.free_floats],
        written=written,
        neighbours=[
            (one, other, -bytes_spanned(tensors[other]), bytes_spanned(tensors[one]))
            for one, other in itertools.product(written, range(len(tensors)))
            if tensors[other].data_ptr() != tensors[one].data_ptr()
        ],
        allocations=sources.layouts,
        derived=sources.derived,
        programs=[(run.program, run.program.picker(each)) for run, each in zip(runs, places, strict=True)],
        results=_collector(type(results), returned),
    )


def _collector(kind: Any, places: list[int]) -> Callable[[list[Tensor]], Any]:
    pick = itemgetter(*places)
    if kind in PLAIN_TYPES:
        return pick
    if kind is list or len(places) == 1:
        return lambda tensors: kind(map(tensors.__getitem__, places))
    return lambda tensors: tuple.__new__(kind, pick(tensors))  # in half the time of a named tuple's own constructor


class _Sources:
    """Where a replay finds what the recorded call had. What has no one source raises `LookupError`."""

    def __init__(
        self, tensors: list[Tensor], floats: list[float], allocated: list[Tensor], operands: list[Any]
    ) -> None:
        self._tensors, self._floats, self._allocated, self._operands = tensors, floats, allocated, operands
        self._first_allocation = len(tensors) + len(floats)
        self.layouts = [(tuple(tensor.shape), tensor.stride(), tensor.dtype) for tensor in allocated]
        self.derived: list[tuple[int | None, int]] = []
        self.free_floats: set[int] = set()

    def place_of(self, operand: Tensor | float) -> int:
        """In the list of values."""
        if isinstance(operand, float):
            given = [index for index, value in enumerate(self._floats) if value is operand]
            if len(given) != 1 or sum(each is operand for each in self._operands) != 1:
                return self._derive(None, bits_of(operand))
            self.free_floats.add(given[0])
            return len(self._tensors) + given[0]
        address = operand.data_ptr()
        if not operand.numel():
            return self._derive(None, address)
        for index, tensor in enumerate(self._allocated):
            if tensor.data_ptr() == address:
                return self._first_allocation + index
        index = self.holder_of(operand)
        offset = address - self._tensors[index].data_ptr()
        return self._derive(index, offset) if offset else index

    def holder_of(self, view: Tensor) -> int:
        """The argument that it is; or else the only one that it is a whole view of, or starts in."""
        start, span = view.data_ptr(), bytes_spanned(view)
        holders = (
            [x for x in self._tensors if x is view]
            or [x for x in self._tensors if (x.data_ptr(), bytes_spanned(x)) == (start, span)]
            or [x for x in self._tensors if 0 <= start - x.data_ptr() < bytes_spanned(x)]
        )
        if len({*map(id, holders)}) != 1:
            raise LookupError
        return [*map(id, self._tensors)].index(id(holders[0]))

    def result_for(self, result: Any, written: list[int]) -> int:
        """Its place among the arguments and the allocations. An allocation takes the layout that is returned."""
        if type(result) not in PLAIN_TYPES:
            raise LookupError
        if given := [index for index in written if self._tensors[index] is result]:
            return given[0]
        for index, tensor in enumerate(self._allocated):
            if (tensor.data_ptr(), bytes_spanned(tensor)) == (result.data_ptr(), bytes_spanned(result)):
                self.layouts[index] = tuple(result.shape), result.stride(), result.dtype
                return len(self._tensors) + index
        raise LookupError

    def _derive(self, base: int | None, offset: int) -> int:
        self.derived.append((base, offset))
        return self._first_allocation + len(self._allocated) + len(self.derived) - 1
