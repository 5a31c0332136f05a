"""Which rank has which panel, and the collectives between them.

Only `broadcast`, `all_reduce` and `all_to_all_single` are used, which both NCCL and gloo take on CUDA tensors.
"""

from typing import Any

from torch import Tensor, distributed

from trilith._rounding import divide_up, round_up

# A product packs its operands, which narrow panels pay for. Wide ones take memory, and leave ranks idle at the end.
_PANELS_FOR_A_RANK = 8
_MIN_WIDTH, _MAX_WIDTH = 512, 4096
_TILE = 128


def panel_width(order: int, ranks: int) -> int:
    """How many columns a panel has. The last may have fewer."""
    return min(max(round_up(divide_up(order, _PANELS_FOR_A_RANK * ranks), _TILE), _MIN_WIDTH), _MAX_WIDTH)


def owner_of(panel: int, ranks: int) -> int:
    """Panels are dealt to and fro. Dealt one way, the first rank would get the tallest of every round."""
    turn, place = divmod(panel, ranks)
    return ranks - 1 - place if turn % 2 else place


class Grid:
    """The ranks that share a matrix. All must call the same collectives in the same order.

    A collective runs on the back end's own stream, behind all that the current stream has been given. Its tensor must
    be kept and left alone until `wait()`, after which the current stream is behind it, and may use or free the memory.
    """

    def __init__(self, group: distributed.ProcessGroup, order: int) -> None:
        self._group, self.rank, self.size = group, group.rank(), group.size()
        self.order, self.width = order, panel_width(order, self.size)
        self.columns = [range(order)[first : first + self.width] for first in range(0, order, self.width)]
        self.owners = [owner_of(panel, self.size) for panel in range(len(self.columns))]

    def start_broadcast(self, tensor: Tensor, source: int) -> Any:
        """Of a contiguous tensor."""
        if source == self.rank:
            tensor = tensor.data  # gloo writes a CUDA tensor's values back, which autograd would take for a change
        return distributed.broadcast(tensor, group=self._group, group_src=source, async_op=True)

    def start_sum(self, tensor: Tensor) -> Any:
        """Of a contiguous tensor, in place. One that only one rank adds to has that rank's bits everywhere."""
        return distributed.all_reduce(tensor, group=self._group, async_op=True)

    def summed(self, tensor: Tensor) -> Tensor:
        """The same, and wait."""
        if tensor.numel():
            self.start_sum(tensor).wait()
        return tensor

    def swap(self, incoming: Tensor, outgoing: Tensor, incoming_sizes: list[int], outgoing_sizes: list[int]) -> None:
        """Every rank sends a run of entries to every rank."""
        distributed.all_to_all_single(incoming, outgoing, incoming_sizes, outgoing_sizes, group=self._group)
