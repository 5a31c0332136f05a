import pytest
import torch
from support.matrices import damped_gram

import trilith
from trilith._jit.arguments import Workspace
from trilith._jit.program import Memset, Program
from trilith._ops.gemm.build import build as gemm
from trilith._ops.gemm.geam import build_geam
from trilith._ops.potrf.build import build as potrf
from trilith._ops.trsm.build import build as trsm
from trilith._torch.operation import launch


def by_halves(device, a, info, minus_one):
    """A blocked Cholesky factorisation in place, joined from the builds of its steps."""
    half = a.shape[-1] // 2
    top, below = a.viewed(lambda x: x[:half, :half]), a.viewed(lambda x: x[half:, :half])
    rest = a.viewed(lambda x: x[half:, half:])
    return Program(
        potrf(device, top, info, top, False, "full"),
        trsm(device, below, A=top.mT, B=below, upper=True, left=False),
        gemm(device, rest, a=below, b=below.mT, dtype=a.dtype, alpha=minus_one, addend=rest, out_triangle="lower"),
        potrf(device, rest, info, rest, False, "full"),
    )


def test_programs_join_on_views_of_one_operand(device):
    x = torch.randn(100, 100, dtype=torch.float64, device=device)
    a = x @ x.T + torch.eye(100, device=device)
    expected = trilith.cholesky(a)
    assert launch(by_halves, a=a, info=a.new_empty((), dtype=torch.int32), minus_one=-1.0)
    torch.testing.assert_close(a.tril(), expected)


@pytest.mark.parametrize("condition", [0, 1])
def test_a_conditional_program_runs_only_if_the_device_says_so(device, condition):
    def build(device, a, info, minus_one, copy, wanted):
        return Program(by_halves(device, a, info, minus_one), build_geam(device, copy, a)).only_if(wanted.data)

    given = damped_gram(n=100).to(device)
    a, copy, wanted = given.clone(), torch.zeros_like(given), torch.tensor(condition, dtype=torch.int32, device=device)
    assert launch(build, a=a, info=torch.empty_like(wanted), minus_one=-1.0, copy=copy, wanted=wanted)
    torch.testing.assert_close(a.tril(), torch.linalg.cholesky(given) if condition else given.tril())
    assert torch.equal(copy, condition * a)


def test_joined_programs_share_their_workspace_but_not_the_outer_one():
    outer, first, second = Workspace(), Workspace(), Workspace()
    parts = [
        Program(Memset(each.take(torch.uint8, size), size), workspaces=[each])
        for each, size in ((first, 256), (second, 1024))
    ]
    outer.take(torch.float32, 100)
    joined = Program(*parts, workspaces=[outer])
    assert joined.workspace_bytes == 512 + 1024
    assert joined.by_name((), 4096) == {outer: 4096, first: 4096 + 512, second: 4096 + 512}


def test_programs_that_run_side_by_side_share_no_workspace():
    first, second = Workspace(), Workspace()
    urgent, other = (
        Program(Memset(each.take(torch.uint8, size), size), workspaces=[each])
        for each, size in ((first, 256), (second, 1024))
    )
    both = Program(urgent.beside(other))
    assert both.workspace_bytes == 256 + 1024
    assert both.by_name((), 4096) == {second: 4096, first: 4096 + 1024}
