"""Rectangles of a matrix that lie on different ranks, and the two ways in which they travel."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from trilith._distributed.grid import Grid


class Block(NamedTuple):
    """Every rank knows where it lies. Only its own has the values."""

    rank: int
    rows: range
    columns: range
    values: Tensor | None

    @property
    def shape(self) -> tuple[int, int]:
        """That of its values."""
        return len(self.rows), len(self.columns)

    def part(self, rows: range, columns: range) -> "Block":
        """What it has of those rows and columns of the matrix."""
        rows, columns = _common(rows, self.rows), _common(columns, self.columns)
        places = _places(rows, self.rows), _places(columns, self.columns)
        return Block(self.rank, rows, columns, None if self.values is None else self.values[places])

    def transposed(self) -> "Block":
        """Its mirror image in the diagonal."""
        return Block(self.rank, self.columns, self.rows, None if self.values is None else self.values.mT)


def exchange(grid: Grid, sources: Sequence[Block], targets: Sequence[Block], like: Tensor) -> None:
    """Copy what the sources, which are disjoint, have of each target.

    It goes in rounds, in each of which a rank sends about one panel's entries at most, and receives as many.
    """
    rounds: Counter[tuple[int, int]] = Counter()
    sent: defaultdict[int, dict[int, Tensor]] = defaultdict(dict)
    received: defaultdict[int, dict[int, Tensor]] = defaultdict(dict)
    for source, target in itertools.product(sources, targets):
        rows, columns = _common(source.rows, target.rows), _common(source.columns, target.columns)
        if not (rows and columns):
            continue
        pair, stays = (source.rank, target.rank), source.rank == target.rank
        height = len(rows) if stays else max(1, grid.order * grid.width // grid.size // len(columns))
        for first in range(0, len(rows), height):
            old, new = (block.part(rows[first : first + height], columns).values for block in (source, target))
            if old is not None and new is not None:
                new.copy_(old)
            elif old is not None:
                sent[rounds[pair]][target.rank] = old
            elif new is not None:
                received[rounds[pair]][source.rank] = new
            rounds[pair] += not stays
    for turn in range(max(rounds.values(), default=0)):
        _swap(grid, sent[turn], received[turn], like)


def broadcast_in_turn(
    grid: Grid, blocks: Sequence[Block], like: Tensor, prepare: Callable[[int, Tensor], None] | None = None
) -> Iterator[Tensor]:
    """Give every rank each block's values, which last until the next are asked for. Those travel meanwhile.

    Before a block leaves, its rank calls `prepare` with its index and the values of the one before.
    """
    buffers: dict[int, Tensor] = {}

    def start(index: int) -> tuple[Tensor, Any]:
        block = blocks[index]
        values = block.values
        if values is None or not values.is_contiguous():
            # All work on the buffer's last block has been queued, and the broadcast comes behind that.
            if index % 2 not in buffers:
                buffers[index % 2] = like.new_empty(max(len(each.rows) * len(each.columns) for each in blocks))
            room = buffers[index % 2][: len(block.rows) * len(block.columns)].view(block.shape)
            values = room if values is None else room.copy_(values)
        return values, grid.start_broadcast(values, block.rank)

    if not blocks:
        return
    coming, broadcast = start(0)
    for following in range(1, len(blocks) + 1):
        broadcast.wait()
        arrived = coming
        if following < len(blocks):
            if prepare and blocks[following].rank == grid.rank:
                prepare(following, arrived)
            coming, broadcast = start(following)
        yield arrived


def _swap(grid: Grid, sent: dict[int, Tensor], received: dict[int, Tensor], like: Tensor) -> None:
    """One round. A rank sends itself one idle entry, so that no back end meets an empty tensor."""
    outgoing_sizes, incoming_sizes = (
        [parts[rank].numel() if rank in parts else int(rank == grid.rank) for rank in range(grid.size)]
        for parts in (sent, received)
    )
    outgoing, incoming = like.new_empty(sum(outgoing_sizes)), like.new_empty(sum(incoming_sizes))
    for rank, part in sent.items():
        outgoing.split(outgoing_sizes)[rank].view(part.shape).copy_(part)
    grid.swap(incoming, outgoing, incoming_sizes, outgoing_sizes)
    for rank, part in received.items():
        part.copy_(incoming.split(incoming_sizes)[rank].view(part.shape))


def _common(first: range, second: range) -> range:
    start = max(first.start, second.start)
    return range(start, max(start, min(first.stop, second.stop)))


def _places(part: range, whole: range) -> slice:
    return slice(part.start - whole.start, part.stop - whole.start)
