"""From a call's DTensors to this rank's shares, and from its results back."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from trilith._distributed.agreement import agree, agree_on_values
from trilith._distributed.functions import Cholesky, GaussianLogProb, LogdetSpd, SolveSpd, SolveTriangular
from trilith._distributed.grid import Grid
from trilith._distributed.shares import Cut
from trilith._tensor.checks import Precision
from trilith._torch.dtensor import as_dtensor, cutting_axis, from_share, guarded, run_on_shards, share_of


class CutMatrix:
    """A matrix that one axis of its mesh cuts by rows or by columns. The methods take checked arguments."""

    def __init__(self, function: str, matrix: DTensor, arguments: Mapping[str, Any]) -> None:
        """Every rank must make one, and waits here for the others."""
        mesh_axis = cutting_axis(matrix)
        assert mesh_axis is not None
        self._matrix, self._mesh, self._mesh_axis = matrix, matrix.device_mesh, mesh_axis
        self._grid = Grid(self._mesh.get_group(mesh_axis), matrix.shape[-1])
        agree(matrix, function, arguments)

    def cholesky(self, upper: bool, precision: Precision) -> tuple[Tensor, Tensor]:
        """The factor, which is cut and laid out as the matrix is, and info."""
        lower, info = Cholesky.run(*self._as_lower(upper), precision)
        factor = from_share(lower.mT if upper else lower, self._matrix, self._mesh, self._matrix.placements)
        return guarded(factor, [factor]), self._joined(info)

    def solve_triangular(self, b: Tensor, upper: bool, left: bool, unitriangular: bool) -> Tensor:
        """The solution is cut as `b` is."""
        return self._substituted(b, -2 if left else -1, upper, [upper == left], unitriangular)

    def cholesky_solve(self, b: Tensor, upper: bool) -> Tensor:
        """Likewise."""
        return self._substituted(b, -2, upper, [False, True], False)

    def solve_spd(self, b: Tensor) -> tuple[Tensor, Tensor]:
        """Likewise, with info. `b` may be one vector."""
        (a, cut), vectors = self._as_lower(), self._vectors(b, -min(b.ndim, 2))
        x, info = SolveSpd.run(a, vectors.columns, cut, vectors.cut)
        return self._joined(vectors.as_given(x), b.shape, vectors.cut_dimension), self._joined(info)

    def logdet_spd(self) -> tuple[Tensor, Tensor]:
        """With info."""
        logdet, info = LogdetSpd.run(*self._as_lower())
        return self._joined(logdet), self._joined(info)

    def gaussian_log_prob(self, residuals: Tensor, is_factor: bool) -> tuple[Tensor, Tensor]:
        """With info. The densities are cut where the residuals' batch is."""
        (a, cut), vectors = self._as_lower(), self._vectors(residuals, -1)
        row, info = GaussianLogProb.run(a, vectors.columns, cut, vectors.cut, is_factor)
        dimension = vectors.cut_dimension if vectors.cut.axis == 1 else None
        densities = self._joined(vectors.as_given(row)[..., 0], residuals.shape[:-1], dimension)
        return guarded(densities, [self._matrix] if is_factor else []), self._joined(info)

    def difference(self, first: Tensor, second: Tensor) -> Tensor:
        """Either may be a plain tensor. DTensor's own subtraction leaves a broadcast operand's gradient unsummed."""
        operands = [self._as_dtensor(first), self._as_dtensor(second)]
        difference: Tensor = run_on_shards(torch.sub, operands, torch.sub, core=0)
        return difference

    def _substituted(self, b: Tensor, along: int, upper: bool, sweeps: Sequence[bool], is_unit: bool) -> Tensor:
        (a, cut), vectors = self._as_lower(upper), self._vectors(b, along)
        x = SolveTriangular.run(a, vectors.columns, cut, vectors.cut, sweeps, is_unit)
        return guarded(self._joined(vectors.as_given(x), b.shape, vectors.cut_dimension), [self._matrix])

    def _as_lower(self, upper: bool = False) -> tuple[Tensor, Cut]:
        share, order = share_of(self._matrix), self._grid.order
        is_column_major = self._matrix.stride(0) < self._matrix.stride(1)
        cut = Cut(self._grid, (order, order), self._cut_dimension(self._matrix), is_column_major=is_column_major)
        return (share.mT, cut.transposed()) if upper else (share, cut)

    def _vectors(self, x: Tensor, along: int) -> "_Vectors":
        """Only a cut by the matrix's own axis of the mesh is kept."""
        whole = self._as_dtensor(x)
        dimension = self._cut_dimension(whole)
        share = share_of(whole, self._placements(dimension))
        return _Vectors(self._grid, share, x.shape, along % x.ndim, dimension)

    def _as_dtensor(self, x: Tensor) -> DTensor:
        if not isinstance(x, DTensor):
            agree_on_values(self._mesh, x)
        return as_dtensor(x, self._mesh)

    def _cut_dimension(self, x: DTensor) -> int | None:
        placement = x.placements[self._mesh_axis]
        return placement.dim if isinstance(placement, Shard) else None

    def _placements(self, dimension: int | None) -> list[Placement]:
        placements: list[Placement] = [Replicate()] * self._mesh.ndim
        if dimension is not None:
            placements[self._mesh_axis] = Shard(dimension)
        return placements

    def _joined(self, share: Tensor, shape: Sequence[int] = (), dimension: int | None = None) -> Tensor:
        return from_share(share, torch.empty(shape, device="meta"), self._mesh, self._placements(dimension))


class _Vectors:
    """Makes the vectors along one dimension of a tensor the columns of a matrix, of which each rank has a run."""

    def __init__(self, grid: Grid, share: Tensor, shape: Sequence[int], along: int, cut_dimension: int | None) -> None:
        others = sorted(set(range(len(shape))) - {along}, key=lambda each: (each != cut_dimension, each))
        sizes = [shape[each] for each in others]
        axis = None if cut_dimension is None else int(cut_dimension != along)
        unit = max(1, math.prod(sizes[1:])) if axis == 1 else 1
        self.cut, self.cut_dimension = Cut(grid, (shape[along], math.prod(sizes)), axis, unit), cut_dimension
        self._order, self._own_sizes = [along, *others], [share.shape[each] for each in others]
        self.columns = share.permute(self._order).reshape(share.shape[along], math.prod(self._own_sizes))

    def as_given(self, columns: Tensor) -> Tensor:
        """Columns of any length, in the share's dimensions."""
        return columns.reshape(len(columns), *self._own_sizes).movedim(list(range(len(self._order))), self._order)
