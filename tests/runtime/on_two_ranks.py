"""What each rank of test_sharding.py runs."""

import sys
from functools import partial

import pytest
import torch
from support.matrices import damped_gram
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import trilith

N = 6

FUNCTIONS = {
    "cholesky": lambda a, _: trilith.cholesky(a),
    "solve_triangular": partial(trilith.solve_triangular, upper=False),
    "solve_triangular, right": lambda a, b: trilith.solve_triangular(a, b.mT, upper=True, left=False),
    "cholesky_update": trilith.cholesky_update,
    "cholesky_solve": lambda a, b: trilith.cholesky_solve(b, a),
    "cholesky_inverse": lambda a, _: trilith.cholesky_inverse(a),
    "triangular_inverse": lambda a, _: trilith.triangular_inverse(a, upper=False),
    "solve_spd": trilith.solve_spd,
    "logdet_spd": lambda a, _: trilith.logdet_spd(a),
    "gaussian_log_prob": lambda a, b: trilith.gaussian_log_prob(b[..., 0], a),
    "gaussian_log_prob, from a factor": lambda a, b: trilith.gaussian_log_prob(b[..., 0], factor=a),
    "inverse_cholesky": lambda a, _: trilith.inverse_cholesky(a),
    "inverse_spd": lambda a, _: trilith.inverse_spd(a),
    "lu_factor": lambda a, _: trilith.lu_factor(a).LU,
    "lu": lambda a, _: trilith.matmul(*trilith.lu(a[..., :4])[:2]),
    "lu_solve": lambda a, b: trilith.lu_solve(*trilith.lu_factor(a), b, adjoint=True),
    "solve": trilith.solve,
    "inv": lambda a, _: trilith.inv(a),
    "det": lambda a, _: trilith.det(a),
    "slogdet": lambda a, _: trilith.slogdet(a).logabsdet,
    "eigh": lambda a, _: trilith.eigh(a).eigenvectors,
    "eigvalsh": lambda a, _: trilith.eigvalsh(a),
    "svd": lambda _, b: trilith.svd(b, False).Vh,
    "svdvals": lambda _, b: trilith.svdvals(b),
    "pinv": lambda _, b: trilith.pinv(b),
    "polar": lambda _, b: trilith.polar(b).H,
    "matmul": trilith.matmul,
}


def problem(a_batch, b_batch):
    return damped_gram(*a_batch, n=N, damping=1), torch.randn(*b_batch, N, 2, dtype=torch.float64)


def spread(tensor, placement):
    return distribute_tensor(tensor, MESH, [placement])


def with_gradients(function, operands):
    operands = [operand.detach().requires_grad_() for operand in operands]
    result = function(*operands)
    gradients = torch.autograd.grad(result, operands, result.detach(), allow_unused=True)
    return result, *(gradient for gradient in gradients if gradient is not None)


def assert_same(ours, expected):
    wholes = [x.full_tensor() if hasattr(x, "full_tensor") else x for x in ours]
    torch.testing.assert_close(wholes, list(expected), check_device=False)


def check_every_function_stays_on_its_rank(batch, axis):
    operands = problem(batch, batch)
    sharded = [spread(operand, Shard(axis)) for operand in operands]
    for name, function in FUNCTIONS.items():
        with CommDebugMode() as traffic:
            results = with_gradients(function, sharded)
        assert traffic.get_total_counts() == 0, name
        assert all(result.placements == (Shard(axis),) for result in results), name
        assert_same(results, with_gradients(function, operands))


def check_stored_gradients_stay_on_their_ranks():
    """Autograd copies one that lacks its tensor's strides. With uneven shares, PyTorch 2.11 gathers it for that."""
    operands = [x.requires_grad_() for x in problem((2, 3), (2, 3))]
    sharded = [spread(x.detach(), Shard(1)).requires_grad_() for x in operands]
    with CommDebugMode() as traffic:
        for a, b in (operands, sharded):
            x = trilith.solve_spd(a, b)
            x.backward(x.detach())
    assert traffic.get_total_counts() == 0
    assert all(x.grad.placements == (Shard(1),) for x in sharded)
    assert_same([x.grad for x in sharded], [x.grad for x in operands])


def check_second_derivatives():
    """The first gradient comes replicated, as that of a sum does."""

    def penalised(a, b):
        a, b = a.requires_grad_(), b.requires_grad_()
        x = trilith.solve_spd(a, b)
        weights = x.redistribute(placements=[Replicate()]) if hasattr(x, "redistribute") else x
        results = x, *torch.autograd.grad(x, (a, b), weights, create_graph=True)
        return torch.autograd.grad(results, (a, b), [result.detach() for result in results])

    for batch, placement in [((3,), Shard(0)), ((), Replicate())]:
        a, b = problem(batch, (3,))
        assert_same(penalised(spread(a, placement), spread(b, Shard(0))), penalised(a, b))


def check_one_factor_serves_every_rank():
    solve = FUNCTIONS["cholesky_solve"]
    a, b = problem((), (4,))
    expected, sharded = with_gradients(solve, (a, b)), spread(b, Shard(0))
    for shared in (spread(a, Replicate()), a):
        with CommDebugMode() as traffic:
            solve(shared, sharded)
        assert traffic.get_total_counts() == 0
        assert_same(with_gradients(solve, (shared, sharded)), expected)


def check_a_cut_through_the_matrices_is_gathered():
    a, b = problem((4,), (4,))
    assert_same([trilith.solve_spd(spread(a, Shard(1)), spread(b, Shard(0)))], [trilith.solve_spd(a, b)])


def check_an_output_may_be_the_input():
    a, _ = problem((4,), ())
    sharded, info = spread(a.clone(), Shard(0)), spread(torch.ones(4, dtype=torch.int32), Shard(0))
    with CommDebugMode() as traffic:
        trilith.cholesky(sharded, out=torch.empty_like(sharded))
        trilith.cholesky_ex(sharded, out=(sharded, info))
        trilith.cholesky_inverse(sharded, out=sharded)
    assert traffic.get_total_counts() == 0
    assert_same([sharded, info], [a.inverse(), torch.zeros(4, dtype=torch.int32)])


def check_outputs_may_not_overlap():
    a, room = spread(problem((4,), ())[0], Shard(0)), spread(torch.zeros(4, N + 1, N).double(), Shard(0))
    with pytest.raises(trilith.ArgumentError, match=r"out\[1\] overlaps out\[0\]"):
        trilith.qr(a, out=(room[:, :N], room[:, 1:]))
    with pytest.raises(trilith.ArgumentError, match="out overlaps a"):
        trilith.matmul(a, a, out=a)


def check_what_was_changed_in_place_gives_no_gradient():
    a, b = (spread(x, Shard(0)).requires_grad_() for x in problem((4,), (4,)))
    unharmed = trilith.cholesky(a)
    results = [
        trilith.cholesky(a).mul_(2),
        trilith.cholesky_solve(b, a),
        trilith.gaussian_log_prob(b[..., 0], factor=a),
    ]
    with torch.no_grad():
        a.mul_(2)
    for result in results:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.sum().backward()
    unharmed.sum().backward()


def check_a_compiled_call():
    a, b = problem((4,), (4,))
    compiled = torch.compile(trilith.solve_spd, fullgraph=True, backend="aot_eager")
    assert_same([compiled(spread(a, Shard(0)), spread(b, Shard(0)))], [trilith.solve_spd(a, b)])


def check_a_failure_is_its_own_rank_s():
    a = spread(torch.stack([torch.eye(N), -torch.eye(N)]), Shard(0))
    assert trilith.cholesky_ex(a).info.full_tensor().tolist() == [0, 1]
    if MESH.get_rank() == 0:
        assert torch.equal(trilith.cholesky(a).to_local(), a.to_local())
    else:
        with pytest.raises(trilith.NotPositiveDefiniteError):
            trilith.cholesky(a)


torch.distributed.init_process_group("gloo")  # on a machine with a GPU the default would be NCCL alone
MESH = init_device_mesh("cpu", (2,))
torch.manual_seed(0)
check_every_function_stays_on_its_rank((5,), 0)  # unevenly
check_every_function_stays_on_its_rank((3, 4), 1)
check_stored_gradients_stay_on_their_ranks()
check_second_derivatives()
check_one_factor_serves_every_rank()
check_a_cut_through_the_matrices_is_gathered()
check_an_output_may_be_the_input()
check_outputs_may_not_overlap()
check_what_was_changed_in_place_gives_no_gradient()
check_a_compiled_call()
check_a_failure_is_its_own_rank_s()
torch.distributed.destroy_process_group()
sys.stdout.write("passed\n")
