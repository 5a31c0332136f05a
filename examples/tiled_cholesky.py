"""Cholesky's factorisation as tasks on the tiles of one matrix, in place.

It shows how a blocked algorithm becomes a graph. For the factorisation itself, `trilith.cholesky` is quicker.
"""

import torch
from _measuring import announce_device, print_heading, print_row, relative_error, timed
from torch import Tensor

import trilith
from trilith import blas


def tiled_cholesky(a: Tensor, side: int) -> tuple[trilith.Graph, Tensor]:
    """The graph that overwrites the lower triangle of `a` with its factor, and each diagonal tile's `info`."""
    graph = trilith.Graph()
    tiles = [row.split(side, dim=1) for row in a.split(side)]
    infos = a.new_zeros(len(tiles), dtype=torch.int32)
    last_writers: dict[tuple[int, int], trilith.Task] = {}

    def order(task: trilith.Task, written: tuple[int, int], *read: tuple[int, int]) -> None:
        """A tile is read only once it is final, so a task need only follow its tiles' last writers."""
        task.succeed(*(last_writers[tile] for tile in (written, *read) if tile in last_writers))
        last_writers[written] = task

    for k, row in enumerate(tiles):
        pivot, info = row[k], infos[k]
        order(graph.task(trilith.cholesky_ex, pivot, out=(pivot, info)), (k, k))
        for i in range(k + 1, len(tiles)):
            below = tiles[i][k]
            order(graph.task(blas.trsm, pivot.mT, below, upper=True, left=False, out=below), (i, k), (k, k))
            order(graph.task(blas.syrk, below, tiles[i][i], upper=False, alpha=-1, beta=1), (i, i), (i, k))
            for j in range(k + 1, i):
                update = graph.task(blas.gemm, below, tiles[j][k].mT, tiles[i][j], alpha=-1, beta=1)
                order(update, (i, j), (i, k), (j, k))
    return graph, infos


def main() -> None:
    """Time the graph on one stream and on several, and judge the factors by float64."""
    device = announce_device()
    n, side = (4096, 512) if device.type == "cuda" else (200, 64)
    x = torch.randn(n, n, dtype=torch.float64, device=device)
    given = (x @ x.mT / n + torch.eye(n, device=device)).float()
    exact = torch.linalg.cholesky(given.double())

    work = torch.empty_like(given)
    factoring, infos = tiled_cholesky(work, side)
    graph = trilith.Graph()
    graph.copy(work, given).precede(graph.task(factoring))  # so that every run starts from the same matrix

    print(f"Order {n} in tiles of {side}: {factoring}\n")
    print_heading("error")
    for streams in (1, 8):
        graph.streams = streams
        print_row(f"graph, streams={streams}", timed(graph.run)[0], relative_error(work.tril(), exact))
    assert not infos.any(), "the matrix is not positive definite"  # a graph cannot wait in order to raise
    milliseconds, factor = timed(lambda: trilith.cholesky(given))
    print_row("trilith.cholesky", milliseconds, relative_error(factor, exact))


if __name__ == "__main__":
    main()
