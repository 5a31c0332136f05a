"""A program: launches in order, and the workspace that they share."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum
from typing import Annotated, NamedTuple

import torch

from trilith._jit.arguments import ALIGNMENT, Name, Pointer, Workspace, bits_of
from trilith._jit.kernel import Kernel, Launch
from trilith._jit.triton_kernel import TritonLaunch
from trilith._rounding import divide_up


class Clear(NamedTuple):
    """The argument of the kernel that zeroes a workspace."""

    start: Annotated[Pointer, "uint4*"]
    vectors: int


_CLEAR = Kernel("_kernels/memory.cu", "clear", (("CLEAR", 1),), uses_pdl=True, records=(Clear,))
_CLEARING_THREADS = 256


class Memset(NamedTuple):
    """Zeroes bytes."""

    start: Pointer
    nbytes: int


class Mark(Enum):
    """Steps between the first two run beside those between the last two, which have a stream of higher priority."""

    FORK, URGENT, JOIN = range(3)


Step = Launch | TritonLaunch | Memset | Mark


class Program:
    """Built once for each layout of a call's operands, and hashed by identity."""

    def __init__(self, *parts: "Step | Program", workspaces: Iterable[Workspace] = ()) -> None:
        """Join steps and other programs. Those run one after another, so their own workspaces share memory."""
        self.steps: list[Step] = []
        self._offsets: dict[Workspace, int] = {}
        own_bytes, inner_bytes, zeroed = 0, 0, []
        for workspace in workspaces:
            self._offsets[workspace] = own_bytes
            own_bytes += workspace.nbytes
            zeroed += [workspace] if workspace.is_zeroed and workspace.nbytes else []
        for part in parts:
            if isinstance(part, Program):
                self.steps += part.steps
                self._offsets |= {workspace: own_bytes + offset for workspace, offset in part._offsets.items()}
                inner_bytes = max(inner_bytes, part.workspace_bytes)
            else:
                self.steps.append(part)
        self.steps[:0] = [_clearing(workspace, self.steps[0]) for workspace in zeroed]
        self.workspace_bytes: int = own_bytes + inner_bytes
        self.launches = [step for step in self.steps if isinstance(step, Launch | TritonLaunch)]
        used: set[Name] = {step.start.name for step in self.steps if isinstance(step, Memset)}
        used = used.union(*(launch.words.names() for launch in self.launches))
        self.names = sorted(name for name in used if isinstance(name, str))
        """Of the addresses and numbers that each run supplies."""
        self._constants: dict[Name, int] = {name: bits_of(name) for name in used if isinstance(name, float)}

    def only_if(self, condition: Pointer) -> "Program":
        """The same, but if this int is zero when its turn comes, it writes nothing outside its own workspace."""
        assert all(step.start.name in self._offsets for step in self.steps if isinstance(step, Memset))
        conditional = Program(*(x if isinstance(x, Memset | Mark) else x.only_if(condition) for x in self.steps))
        conditional._offsets, conditional.workspace_bytes = self._offsets, self.workspace_bytes
        return conditional

    def beside(self, other: "Program") -> "Program":
        """Both at once, this one first where they compete. Neither has branches, or touches what the other writes."""
        assert not any(isinstance(step, Mark) for step in (*self.steps, *other.steps))
        both = Program(Mark.FORK, other, Mark.URGENT, self, Mark.JOIN)
        both._offsets |= {workspace: other.workspace_bytes + offset for workspace, offset in self._offsets.items()}
        both.workspace_bytes = other.workspace_bytes + self.workspace_bytes
        return both

    def picker(self, places: Mapping[str, int]) -> Callable[[Sequence[int]], tuple[int, ...]]:
        """From a run's values, each at its name's place, to the tuple that the launcher takes."""
        order = [places[name] for name in self.names]
        return operator.itemgetter(*order, order[0])  # one alone would not give a tuple

    def by_name(self, values: Sequence[int], workspace: int) -> dict[Name, int]:
        """That tuple's values, the constants, and the address of each workspace."""
        named: dict[Name, int] = dict(zip(self.names, values, strict=False))
        return named | self._constants | {part: workspace + offset for part, offset in self._offsets.items()}


def _clearing(workspace: Workspace, first: Step) -> Step:
    """A memset would keep the next launch from using PDL. Triton's kernels get one, so that they need no NVRTC."""
    start = Pointer(workspace, torch.int32)
    if not (isinstance(first, Launch) and first.kernel.uses_pdl):
        return Memset(start, workspace.nbytes)
    vectors = workspace.nbytes // ALIGNMENT
    return Launch(_CLEAR, divide_up(vectors, _CLEARING_THREADS), _CLEARING_THREADS, 0).given(Clear(start, vectors))
