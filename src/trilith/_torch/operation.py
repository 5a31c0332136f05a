"""The operation record, and the one driver that runs every operation on plain tensors."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.compiler import is_compiling

from trilith._errors import ArgumentError
from trilith._jit import launcher
from trilith._jit.arguments import ALIGNMENT, Number, Pointer, bits_of
from trilith._jit.program import Program
from trilith._jit.toolchain import triton_version
from trilith._tensor.checks import Array
from trilith._tensor.dtypes import check_device_supports
from trilith._tensor.folding import Operand
from trilith._tensor.layouts import same_view
from trilith._tensor.outputs import Output, as_output, check_memory, copy_into
from trilith._torch.autograd import Derivatives
from trilith._torch.call_cache import Run, cached, note, queue
from trilith._torch.internals import base_of, is_plain_call, is_view, memory_of
from trilith._torch.library import Operator

Build = Callable[..., Program | None]
"""A pure function from a `DeviceInfo`, and results and arguments by name, to a program; or None if it cannot take
their layouts. Tensors and floats come as `Operand`s. A build imports its Triton kernels only when it runs."""


class Result(NamedTuple):
    """A result's layout. It is contiguous unless it says otherwise."""

    shape: Sequence[int]
    dtype: torch.dtype
    is_column_major: bool = False
    like: Tensor | None = None
    """One whose order in memory it keeps."""

    def allocate(self, beside: Tensor) -> Tensor:
        """A tensor that is not filled in, on another's device."""
        if self.like is not None:
            return torch.empty_like(self.like, dtype=self.dtype)
        if self.is_column_major:
            *batch, rows, columns = self.shape
            return beside.new_empty((*batch, columns, rows), dtype=self.dtype).transpose_(-2, -1)
        return beside.new_empty(self.shape, dtype=self.dtype)


@dataclass(eq=False)
class Operation:
    """All that is particular to one operation. Its functions take the schema's arguments by name, already checked."""

    name: str
    schema: str
    """PyTorch's notation. The first argument is a tensor, and a float may stand for another that is only read."""
    results: Callable[..., dict[str, Result]]
    reference: Callable[..., Any]
    """Returns the results by plain PyTorch, for tensors that are not on a GPU."""
    build: Build | None
    """None if the reference is made of other operations, and so serves every device."""
    derivatives: Derivatives | None = None
    restage: Callable[..., object] | None = None
    """Where `build` gives None: fills the results through copies. It takes them and the arguments."""
    may_replace: Sequence[str] | None = None
    """The arguments that an output may be exactly; None for all. From the others it must be apart."""
    is_batched: bool = True
    """Its tensors are batches of matrices that broadcast, so vmap adds an axis and a DTensor's ranks take their own."""
    is_a_check: bool = False
    """It waits for the GPU in order to raise, so a compiler may neither drop it nor put it in a CUDA graph."""

    def __post_init__(self) -> None:
        def compute(*arguments: Any) -> Any:
            return self._run({}, arguments)

        self.compute = cached(compute) if self.build else compute
        self.operator = Operator(
            self.name, self.schema, self.compute, self._allocate, self.derivatives, self.is_batched, self.is_a_check
        )

    def __call__(self, *arguments: Any) -> Any:
        """Return new results, through only those of PyTorch's layers that this call needs."""
        if is_plain_call(*arguments):
            return self.compute(*arguments)
        if is_compiling():
            from trilith._torch.compiling import call_in_graph

            return call_in_graph(self.name, *arguments)
        note(None)
        return self.operator.dispatch(*arguments)

    def into(self, outs: Mapping[str, tuple[str, Array]], *arguments: Any) -> Any:
        """Check the caller's outputs, and `write`. By its result's name, each has its own name and its array."""
        if not (outs or self.operator.written):
            return self(*arguments)
        named = self.named(arguments)
        results, device = self.results(**named), arguments[0].device
        outputs = {
            name: as_output(label, array, results[name].shape, results[name].dtype, device)
            for name, (label, array) in outs.items()
        }
        written = [Output(name, named[name], named[name].shape) for name in self.operator.written]
        replaceable = list(named) if self.may_replace is None else self.may_replace
        replaced = {name: named.pop(name) for name in replaceable}
        check_apart([*written, *outputs.values()], named, replaced)
        return self.write(outputs, *arguments)

    def write(self, outputs: Mapping[str, Output], *arguments: Any) -> Any:
        """Return the results, of which these go into checked outputs."""
        if not outputs:
            return self(*arguments)
        tensors = {name: output.tensor for name, output in outputs.items()}
        if all(x.tensor.shape == x.shape for x in outputs.values()) and is_plain_call(*tensors.values(), *arguments):
            return self._run(tensors, arguments)
        note(None)
        computed = self(*arguments)
        names = self.results(**self.named(arguments))
        results = dict(zip(names, as_list(computed), strict=True))
        for name, output in outputs.items():
            copy_into(output, results[name])
        return self.operator.as_declared(list((results | tensors).values()))

    def named(self, arguments: Sequence[Any]) -> dict[str, Any]:
        """The dispatcher leaves out last arguments that equal their defaults."""
        return dict(zip(self.operator.parameters, arguments, strict=False))

    def _allocate(self, *arguments: Any) -> Any:
        results = self.results(**self.named(arguments)).values()
        return self.operator.as_declared([result.allocate(arguments[0]) for result in results])

    def _run(self, outputs: Mapping[str, Tensor], arguments: Sequence[Any]) -> Any:
        named = self.named(arguments)
        if self.build is None:
            if self.is_a_check:
                note(None)
            return self.reference(**named)
        wanted = self.results(**named)
        results = {name: outputs[name] if name in outputs else wanted[name].allocate(arguments[0]) for name in wanted}
        tensors, written = list(results.values()), [*outputs.values(), *map(named.__getitem__, self.operator.written)]
        increment_version(written)
        run = None
        if tensors[0].numel() and launcher.current.runs_kernels_on(tensors[0]):
            if not (run := _launch(self.build, results | named)):
                assert self.restage, f"{self.name} needs `restage` for the layouts that its build declines"
                self.restage(**results, **named)
        elif any(tensor.numel() for tensor in tensors):
            for tensor, values in zip(tensors, as_list(self.reference(**named)), strict=True):
                if values is not tensor:
                    tensor.copy_(values)
        note(run and Run(*run, [results[name] for name in results if name not in outputs], written))
        return self.operator.as_declared(tensors)


def as_list(results: Tensor | Sequence[Tensor]) -> list[Tensor]:
    """An operation's results, however its schema declares them."""
    return [results] if isinstance(results, Tensor) else list(results)


def launch(build: Build, **arguments: Any) -> bool:
    """Run kernels outside any operation, on plain tensors. Return whether the build took their layouts."""
    note(None)
    return _launch(build, arguments) is not None


def check_apart(outputs: Sequence[Output], inputs: Mapping[str, Any], may_replace: Mapping[str, Any]) -> None:
    """Require that no output overlaps another or an input, except by being exactly one of `may_replace`.

    What has no addresses is passed over, as everything is under a compiler or a transform. Those compute apart.
    """
    tensors = [x for x in (*inputs.values(), *may_replace.values()) if isinstance(x, Tensor)]
    tensors += [output.tensor for output in outputs]
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        raise ArgumentError(f"a derivative is wanted, but a call that writes to {outputs[0].name} has none")
    written = _memories({output.name: output.tensor for output in outputs})
    taken, replaceable = _memories(inputs), _memories(may_replace)
    for name, given, shape in outputs:
        if (out := written.get(name)) is None:
            continue
        if given.shape != shape:
            _check_resizable(name, out, {key: x for key, x in (taken | replaceable).items() if x.numel()} | written)
        check_memory(name, out, taken | {key: x for key, x in replaceable.items() if not same_view(out, x)})
        taken[name] = out


def _memories(values: Mapping[str, Any]) -> dict[str, Tensor]:
    memories = {name: memory_of(value) for name, value in values.items()}
    return {name: memory for name, memory in memories.items() if memory is not None}


def _check_resizable(name: str, empty: Tensor, others: Mapping[str, Tensor]) -> None:
    storage = empty.untyped_storage()
    # `as_subclass` makes a view even of a tensor that has no entries.
    is_shared = is_view(empty) and (type(empty) is Tensor or base_of(empty).numel())
    if is_shared or not storage.resizable():
        raise ArgumentError(f"{name} is an empty view, but only a tensor with memory of its own can be resized")
    # Addresses do not tell whether two have one storage, while one is empty.
    if twins := [other for other, x in others.items() if other != name and x.untyped_storage() is storage]:
        raise ArgumentError(f"{name} shares its memory with {twins[0]}, but needs its own to be resized")


def _launch(build: Build, arguments: Mapping[str, Any]) -> tuple[Program, dict[str, Any]] | None:
    """Return the program that ran, and its operands. The first argument is a tensor."""
    described: list[tuple[Any, ...]] = []
    operands: dict[str, Any] = {}
    values: list[int] = []
    names_by_address: dict[int, str] = {}
    for name, value in arguments.items():
        if isinstance(value, Tensor):
            operands[name], address = value, value.data_ptr()
            values.append(address)
            first = names_by_address.setdefault(address, name)
            described.append((name, first, value.dtype, address % ALIGNMENT == 0, value.shape, value.stride()))
        elif isinstance(value, float):
            operands[name] = value
            values.append(bits_of(value))
            described.append((name,))
        else:
            described.append((name, tuple(value) if isinstance(value, list) else value))
    device = next(iter(operands.values())).get_device()
    program, pick = program_for(build, tuple(described), device, launcher.current)
    if program is None:
        return None
    queue(program, device, pick(values))
    return program, operands


@functools.lru_cache(maxsize=4096)
def program_for(
    build: Build, described: tuple[tuple[Any, ...], ...], device: int, through: launcher.Launcher
) -> tuple[Program | None, Any]:
    """The program cache. It gives each program with what picks its values from those of the operands."""
    arguments: dict[str, Any] = {}
    operands: dict[str, Operand] = {}
    for name, *facts in described:
        match facts:
            case [first, dtype, is_aligned, shape, strides]:
                operands[name] = Operand(Pointer(first, dtype, is_aligned=is_aligned), shape, strides)
            case []:
                operands[name] = Operand(Number(name))
            case [option]:
                arguments[name] = option
    description = through.describe(device)
    check_device_supports(description, [operand.dtype for operand in operands.values() if operand.is_tensor])
    try:
        program = build(description, **operands, **arguments)
    except (AttributeError, ImportError):
        triton_version()  # which explains it, if Triton is missing or too old
        raise
    return program, program and program.picker({name: place for place, name in enumerate(operands)})
