"""One step of a Kalman filter as a graph, replayed for every observation.

The filter follows the growth of twelve series of the US economy as a damped random walk seen through noise. The mean
and the covariance have a branch each, and the graph writes both back for its next run.
"""

from collections.abc import Callable
from functools import partial

import torch
from _data import us_economy
from _measuring import announce_device, print_heading, print_row, relative_error, timed
from torch import Tensor

import trilith
from trilith import blas


class Filter:
    """The model `x' = F x + noise(Q)`, `z = x + noise(R)`, and the estimate of x."""

    def __init__(self, series: Tensor) -> None:
        changes = series.diff(dim=0).T.cov()
        self.f = 0.9 * torch.eye(len(changes)).to(series)
        self.q, self.r = 0.1 * changes, 0.5 * changes
        self.mean, self.observation = series.new_empty(2, len(changes), 1)
        self.covariance = torch.empty_like(changes)

    def step(self) -> None:
        """In plain PyTorch."""
        mean, covariance = self.f @ self.mean, self.f @ self.covariance @ self.f.mT + self.q
        gain = torch.cholesky_solve(covariance, torch.linalg.cholesky_ex(covariance + self.r).L).mT
        self.mean.copy_(mean + gain @ (self.observation - mean))
        self.covariance.copy_(gain @ self.r)

    def step_as_graph(self) -> trilith.Graph:
        """The same. Every edge comes from a task that is another's argument."""
        graph = trilith.Graph()
        mean = graph.task(blas.gemm, self.f, self.mean)
        surprise = graph.task(torch.sub, self.observation, mean)
        moved = graph.task(blas.gemm, self.f, self.covariance)
        covariance = graph.task(trilith.linear, moved, self.f, residual=self.q)
        factor = graph.task(trilith.cholesky_ex, graph.task(blas.geam, covariance, self.r))[0]
        gain = graph.task(trilith.cholesky_solve, covariance, factor).mT
        graph.task(trilith.linear, gain, surprise.mT, residual=mean, out=self.mean)
        graph.task(blas.gemm, gain, self.r, self.covariance)
        return graph

    def follow(self, series: Tensor, step: Callable[[], None]) -> Tensor:
        """The last estimate, from a fresh start."""
        self.mean.zero_()
        self.covariance.copy_(self.r)
        for observation in series[:, :, None]:
            self.observation.copy_(observation)
            step()
        return self.mean.clone()


def main() -> None:
    """Time the filter in float32 both ways, and judge both by float64."""
    series = us_economy().diff(dim=0).to(announce_device())
    wide, narrow = Filter(series), Filter(series.float())
    exact = wide.follow(series, wide.step)

    print(f"{len(series)} steps\n")
    print_heading("error")
    for name, step in {"torch": narrow.step, "graph": narrow.step_as_graph().run}.items():
        milliseconds, estimate = timed(partial(narrow.follow, series.float(), step))
        print_row(name, milliseconds, relative_error(estimate, exact))


if __name__ == "__main__":
    main()
