"""A batch of systems, and the programs that solve it through factors in a workspace."""

from typing import Literal, NamedTuple

import torch

from trilith._jit.arguments import Workspace
from trilith._jit.device import DeviceInfo
from trilith._jit.program import Program
from trilith._ops.gemm.geam import build_geam
from trilith._ops.getrf import laswp
from trilith._ops.getrf.build import build as getrf
from trilith._ops.potrf.build import build as potrf
from trilith._ops.trsm.build import build as trsm
from trilith._tensor.folding import Operand

Kind = Literal["general", "transposed", "positive definite"]
"""A X = B; A^T X = B, by A's own factors; or A X = B, where only A's lower triangle is read."""


class System(NamedTuple):
    """`x` is new, and so apart from the others. `info` has the batch of `a`, and is contiguous."""

    x: Operand
    info: Operand
    a: Operand
    b: Operand | None
    """None stands for the identity."""
    kind: Kind


class Factors(NamedTuple):
    """Room for a batch's factors. A program is None if a build declines its layouts."""

    matrices: Operand
    pivots: Operand
    kind: Kind

    @classmethod
    def in_workspace(cls, workspace: Workspace, system: System, dtype: torch.dtype) -> "Factors":
        """Column-major, as the factorisations' own results are."""
        shape = system.a.shape
        pivots = Operand.in_workspace(workspace, shape[:-1], torch.int32)
        return cls(Operand.in_workspace(workspace, shape, dtype).mT, pivots, system.kind)

    def factor(self, device: DeviceInfo, a: Operand, info: Operand) -> Program | None:
        """`a` is rounded if it has a wider type."""
        if self.kind == "positive definite":
            rounding = [] if a.dtype == self.matrices.dtype else [build_geam(device, self.matrices, a)]
            return _joined(
                *rounding, potrf(device, self.matrices, info, self.matrices if rounding else a, False, "full")
            )
        is_refined = a.dtype != self.matrices.dtype  # then the residual shows an overflow
        return getrf(device, self.matrices, self.pivots, info, a, True, needs_marks=not is_refined)

    def solve(self, device: DeviceInfo, x: Operand, b: Operand) -> Program | None:
        """`b` may be `x` itself."""
        if self.kind == "positive definite":
            return trsm(device, x, L=self.matrices, B=b, upper=False)
        is_transposed, pivots = self.kind == "transposed", self.pivots.viewed(lambda each: each[..., None])
        triangles = self.matrices.mT if is_transposed else self.matrices
        forward = trsm(
            device, x, A=triangles, B=b if is_transposed else x, upper=False, unitriangular=not is_transposed
        )
        backward = trsm(device, x, A=triangles, B=x, upper=True, unitriangular=is_transposed)
        if is_transposed:
            return _joined(forward, backward, laswp.build(device, x, x, pivots, True))
        return _joined(laswp.build(device, x, b, pivots, False), forward, backward)

    def invert(self, device: DeviceInfo, x: Operand) -> Program | None:
        """For general matrices. The identity's columns are swapped last, so that the first sweep can skip its zeros."""
        forward = trsm(device, x, A=self.matrices, upper=False, unitriangular=True)
        backward = trsm(device, x, A=self.matrices, B=x, upper=True)
        return _joined(
            forward, backward, laswp.build(device, x.mT, x.mT, self.pivots.viewed(lambda p: p[..., None]), True)
        )


def direct(device: DeviceInfo, system: System) -> Program | None:
    """Factor and solve in the system's own type."""
    x, info, a, b, _ = system
    factors = Factors.in_workspace(workspace := Workspace(), system, a.dtype)
    solving = factors.solve(device, x, b) if b else factors.invert(device, x)
    return _joined(factors.factor(device, a, info), solving, workspace=workspace)


def _joined(*programs: Program | None, workspace: Workspace | None = None) -> Program | None:
    """One after another, unless a build has declined."""
    built = [program for program in programs if program]
    return Program(*built, workspaces=[workspace] if workspace else []) if len(built) == len(programs) else None
