"""What each rank of test_ranks.py runs. All draw the same matrices, and compare their shares with the plain calls'."""

import contextlib
import itertools
import math
import re
import sys
import time
import weakref
from datetime import timedelta
from functools import partial
from unittest import mock

import pytest
import torch
from support import bounds
from support.matrices import HARD, damped_gram, mirrored, normal
from torch import distributed
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import trilith
from trilith._distributed import cholesky, grid

DEVICE = sys.argv[1]
PLAIN, WHOLE = "a plain tensor", None
WIDTH = 4

OF_A_MATRIX = {
    "cholesky": trilith.cholesky,
    "cholesky, upper": lambda a: trilith.cholesky_ex(a, upper=True).L,
    "logdet_spd": trilith.logdet_spd,
}
OF_COLUMNS = {
    "solve_triangular": partial(trilith.solve_triangular, upper=False),
    "solve_triangular, upper and unit": partial(trilith.solve_triangular, upper=True, unitriangular=True),
    "cholesky_solve": lambda a, b: trilith.cholesky_solve(b, a),
    "cholesky_solve, upper": lambda a, b: trilith.cholesky_solve(b, a, upper=True),
    "solve_spd": trilith.solve_spd,
}
OF_ROWS = {
    "solve_triangular, right": partial(trilith.solve_triangular, upper=False, left=False),
    "solve_triangular, right and upper": partial(trilith.solve_triangular, upper=True, left=False),
    "gaussian_log_prob": lambda a, y: trilith.gaussian_log_prob(y, a),
    "gaussian_log_prob, from a factor": lambda a, y: trilith.gaussian_log_prob(y, factor=a),
}
FUNCTIONS = OF_A_MATRIX | OF_COLUMNS | OF_ROWS


def panels_of(width):
    return mock.patch.object(grid, "panel_width", return_value=width)


def own_part(whole, dimension):
    if dimension in (WHOLE, PLAIN):
        return whole
    length = math.ceil(whole.shape[dimension] / RANKS)
    return whole[(slice(None),) * dimension + (slice(RANK * length, (RANK + 1) * length),)]


def joined(share, shape, dimension):
    if dimension == PLAIN:
        return share
    placement, strides = Replicate() if dimension is WHOLE else Shard(dimension), torch.empty(shape, device="meta")
    return DTensor.from_local(share, MESH, [placement], shape=strides.shape, stride=strides.stride())


def spread(whole, dimension):
    """Without communication: DTensor's own collectives need more of gloo than it has for CUDA tensors."""
    return joined(own_part(whole, dimension).to(DEVICE, copy=True).contiguous(), whole.shape, dimension)


def dimension_of(x):
    return PLAIN if not isinstance(x, DTensor) else getattr(x.placements[0], "dim", WHOLE)


def local(x):
    return (x.to_local() if isinstance(x, DTensor) else x).detach().cpu()


def gathered(x):
    whole = torch.zeros(x.shape, dtype=x.dtype)
    own_part(whole, dimension_of(x)).copy_(local(x))
    distributed.all_reduce(whole)
    return whole


def operands_for(name, n, vectors):
    """What is not read holds NaN."""
    a = damped_gram(n=n, damping=1)
    unread = torch.ones(n, n, dtype=torch.bool).triu(0 if "unit" in name else 1)
    a = a.masked_fill(unread.mT if "upper" in name else unread, math.nan)
    if name in OF_A_MATRIX:
        return [a]
    return [a, normal(*vectors, n) if name in OF_ROWS else normal(*vectors[:-1], n, *vectors[-1:])]


def compare(name, function, operands, dimensions, wanted=(True, True, True)):
    """The result and the gradients: their values, and how they are cut."""
    plain = [x.clone().requires_grad_(wants) for x, wants in zip(operands, wanted, strict=False)]
    cut = [spread(x.detach(), d).requires_grad_(x.requires_grad) for x, d in zip(plain, dimensions, strict=False)]
    expected, result = function(*plain), function(*cut)
    along = dimensions[0 if name in OF_A_MATRIX else 1]
    is_whole = along in (PLAIN, WHOLE) or along >= expected.ndim
    assert (dimension_of(result), result.shape) == (WHOLE if is_whole else along, expected.shape), name
    weights = torch.randn_like(expected)
    expected.backward(weights)
    result.backward(spread(weights, dimension_of(result)))
    pairs = [(result, expected), *zip(cut, plain, strict=True)]
    for ours, theirs in zip(cut, plain, strict=True):
        if theirs.requires_grad:
            assert dimension_of(ours.grad) == dimension_of(ours), name
            pairs.append((ours.grad, theirs.grad))
    for place, (ours, theirs) in enumerate(pairs):
        note = f"{name}, {[tuple(x.shape) for x in operands]} cut along {dimensions}, tensor {place}: {{}}".format
        share = own_part(theirs.detach(), dimension_of(ours))
        torch.testing.assert_close(local(ours), share, rtol=1e-9, atol=1e-10, equal_nan=True, msg=note)


class LiveBytes(TorchDispatchMode):
    """For the CPU, whose allocator keeps no count: the most that operators' results have held at once."""

    now = most = 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if DTensor in types:
            return NotImplemented  # it comes back with the shares
        results = operator(*arguments, **options or {})
        for storage in self.storages_in(results) - self.storages_in((arguments, options)):
            self.add(storage.nbytes())
            weakref.finalize(storage, self.add, -storage.nbytes())
        return results

    def storages_in(self, tree):
        return {x.untyped_storage() for x in tree_leaves(tree) if type(x) is torch.Tensor and x.is_cpu}

    def add(self, count):
        self.now += count
        self.most = max(self.most, self.now)


@contextlib.contextmanager
def at_most(limit, name):
    """Bytes beyond those at the start. Too few would mean that the count is broken."""
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        start = torch.cuda.memory_allocated()
        yield
        peak = torch.cuda.max_memory_allocated() - start
    else:
        with LiveBytes() as live:
            yield
        peak = live.most
    assert limit / 2 < peak <= limit, f"{name} took {peak} bytes of {limit}"


def check_peak_memory():
    """Beside its argument's share a call takes two more, and panels. The factor and its gradient are the caller's."""
    n, width = (4096, 64) if DEVICE == "cuda" else (256, 8)
    limit = 4 * (2 * n * n / RANKS + 8 * n * width)
    whole, y = torch.full((n, n), 0.5).fill_diagonal_(2), torch.randn(n, 1).to(DEVICE)
    with panels_of(width):
        a = spread(whole, 0).requires_grad_()
        with at_most(limit, "gaussian_log_prob"):
            trilith.gaussian_log_prob(y[:, 0], a).to_local().backward()
        a = spread(whole, 1).requires_grad_()
        with at_most(limit, "solve_spd"):
            trilith.solve_spd(a, y).to_local().sum().backward()
        with at_most(limit, "cholesky"):
            factor = trilith.cholesky(a)
        weights = spread(whole, 1)
        with at_most(limit, "cholesky's gradient"):
            torch.autograd.grad(factor, a, weights)
        with at_most(limit, "cholesky_solve"):
            torch.autograd.grad(trilith.cholesky_solve(y, factor).to_local().sum(), factor)


def check_results_and_gradients():
    """One vector travels to the panels, and the panels to 3 or 19 vectors, which leave ranks none or several blocks."""
    cuts = itertools.cycle(itertools.product((0, 1), (0, 1, WHOLE, PLAIN)))
    for name, function in FUNCTIONS.items():
        for n, count in [(24, 1), (23, 3), (23, 1), (37, 19), (22, 1)][:: 2 if name in OF_A_MATRIX else 1]:
            for _ in range(5 if name in OF_A_MATRIX else 1):
                dimensions = next(cuts)
            compare(name, function, operands_for(name, n, [count]), dimensions)


def check_every_cut_of_the_operands():
    for name, count in itertools.product(["solve_spd", "gaussian_log_prob"], (1, 6)):
        for dimensions in itertools.product((0, 1), (0, 1, WHOLE, PLAIN)):
            compare(name, FUNCTIONS[name], operands_for(name, 9, [count]), dimensions)


def check_tiny_orders_and_empty_shares():
    for (name, function), (n, count, *dimensions) in itertools.product(
        FUNCTIONS.items(), [(0, 2, 0, 1), (1, 1, 1, 0), (2, 2, 0, 0), (5, 0, 1, 1)]
    ):
        compare(name, function, operands_for(name, n, [count]), dimensions)


def check_one_gradient_at_a_time():
    for name in ("cholesky_solve", "solve_spd", "gaussian_log_prob", "gaussian_log_prob, from a factor"):
        for wanted in [(True, False), (False, True)]:
            compare(name, FUNCTIONS[name], operands_for(name, 9, [3]), (0, 0), wanted)


def check_vectors_batches_and_a_mean():
    for name, dimension in itertools.product(["solve_spd", "gaussian_log_prob"], (0, WHOLE, PLAIN)):
        compare(name, FUNCTIONS[name], operands_for(name, 10, []), (0, dimension))
    for name, dimension in itertools.product(["solve_spd", "solve_triangular, right", "gaussian_log_prob"], range(3)):
        compare(name, FUNCTIONS[name], operands_for(name, 10, [3, 5]), (1, dimension))
    cases = [([], (0, 0, 0)), ([], (1, WHOLE, PLAIN)), ([], (1, PLAIN, PLAIN))]
    if DEVICE == "cpu":  # these use DTensor's own collectives
        cases += [([5], (0, 0, WHOLE)), ([5], (0, 0, 0)), ([], (0, WHOLE, 0))]
    for batch, dimensions in cases:
        operands = [*operands_for("gaussian_log_prob", 10, batch), normal(10)]
        compare("a mean", lambda a, y, mean: trilith.gaussian_log_prob(y, a, mean=mean), operands, dimensions)


def check_transposed_operands():
    for n, dimensions in [(9, (0, 1)), (12, (1, 0))]:
        operands = [operands_for("upper", n, [1])[0], normal(5, n)]
        for name, function in {
            "a solve": lambda a, b: trilith.solve_spd(a.mT, b.mT).mT,
            "a factor and a solve": lambda a, b: trilith.cholesky_solve(b.mT, trilith.cholesky(a.mT).mT, True).mT,
        }.items():
            compare(name, function, operands, dimensions)


def check_outputs():
    a, b = damped_gram(n=13), normal(13, 2)
    factor, x, info = spread(a, 0), spread(b, 0), spread(torch.tensor(7, dtype=torch.int32), WHOLE)
    assert trilith.cholesky_ex(factor, out=(factor, info)).L is factor
    assert trilith.cholesky_solve(x, factor, out=x) is x
    torch.testing.assert_close(gathered(x), torch.linalg.solve(a, b))
    assert local(info) == 0
    other = spread(a, 0)
    assert trilith.cholesky(other, out=other) is other
    assert torch.equal(local(other), local(factor))
    trilith.solve_triangular(factor, spread(b, 0), upper=False, out=x)
    torch.testing.assert_close(gathered(factor) @ gathered(x), b)


def broadcast_as_on_cuda(tensor, real=distributed.broadcast, **options):
    """For a CUDA tensor, gloo copies the result into the sender's too."""
    return real(tensor.copy_(tensor.clone()), **options)


@mock.patch.object(distributed, "broadcast", broadcast_as_on_cuda)
def check_a_graph_may_be_kept_but_not_differentiated():
    a, y = spread(damped_gram(n=13), 0).requires_grad_(), normal(13).to(DEVICE)
    many, factor = spread(normal(13, 7), 1), trilith.cholesky(a)
    solutions = trilith.solve_spd(a, y), trilith.solve_spd(a, many), trilith.cholesky_solve(many, factor)
    for result in (trilith.gaussian_log_prob(y, a), trilith.logdet_spd(a), *solutions, factor):
        loss = result.to_local().sum()
        first, second = (torch.autograd.grad(loss, a, retain_graph=True)[0] for _ in range(2))
        assert torch.equal(local(first), local(second))
        with pytest.raises(trilith.ArgumentError, match="no second derivative"):
            torch.autograd.grad(loss, a, create_graph=True)


def check_a_factor_that_was_changed_in_place_gives_no_gradient():
    a, b = damped_gram(n=9), normal(9, 9).to(DEVICE).requires_grad_()
    factor, other = trilith.cholesky(spread(a, 0).requires_grad_()), spread(a, 1)
    results = [
        factor.mul_(2),
        trilith.solve_triangular(other, b, upper=False),
        trilith.gaussian_log_prob(b, factor=other),
    ]
    unharmed = trilith.solve_spd(other, b)  # it has its own factor
    trilith.cholesky(other, out=other)
    for result in results:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.to_local().sum().backward()
    unharmed.to_local().sum().backward()


def check_inference_mode():
    a, b = damped_gram(n=9), normal(9)
    for dimension in (0, PLAIN):
        cut = spread(a, 0).requires_grad_(), spread(b, dimension).requires_grad_()
        with torch.inference_mode():
            x = trilith.solve_spd(*cut)
        torch.testing.assert_close(local(x), own_part(torch.linalg.solve(a, b), dimension))


def check_a_rank_without_panels_repeats_a_checkpointed_call():
    for name in ("cholesky", "logdet_spd", "cholesky_solve", "solve_spd", "gaussian_log_prob"):
        function = partial(checkpoint, FUNCTIONS[name], use_reentrant=False)
        compare(name, function, operands_for(name, WIDTH, [1]), (0, PLAIN))


def check_every_rank_has_the_same_info_and_raises():
    n, y = 18, normal(18).to(DEVICE)
    for row, column, value in [(0, 0, -1), (6, 6, 0), (17, 17, -1), (13, 2, math.nan), (9, 8, math.inf)]:
        whole = damped_gram(n=n, damping=1)
        whole[row, column], whole[-1, -1] = value, -1
        a = spread(whole, row % 2)
        outcomes = [trilith.cholesky_ex(a), trilith.solve_spd_ex(a, y), trilith.logdet_spd_ex(a)]
        for _, info in [*outcomes, trilith.gaussian_log_prob_ex(y, a)]:
            assert (dimension_of(info), info.dtype, local(info).tolist()) == (WHOLE, torch.int32, row + 1)
    calls = [trilith.cholesky, partial(trilith.cholesky_ex, check_errors=True), trilith.logdet_spd]
    for call in [*calls, partial(trilith.solve_spd, B=y), partial(trilith.gaussian_log_prob, y)]:
        with pytest.raises(trilith.NotPositiveDefiniteError, match="minor of order 10 "):
            call(a)


def check_bad_arguments_raise_on_every_rank():
    n, is_last = 4 * RANKS, RANK == RANKS - 1
    whole = damped_gram(n=n).to(DEVICE)
    a, b = spread(whole, 0), normal(n, 1).to(DEVICE)
    uneven = whole[: 3 if is_last else 5 if RANK == 0 else 4]
    room = whole.new_zeros(5, n)
    shifted = partial(
        trilith.cholesky, joined(room[:4], (n, n), 0), out=joined(room[1:] if is_last else room[:4], (n, n), 0)
    )
    other_mesh = DeviceMesh.from_group(distributed.group.WORLD, DEVICE, mesh_dim_names=("other",))
    for call, message in [
        (lambda: trilith.cholesky(spread(whole[1:], 0)), "square"),
        (lambda: trilith.cholesky(spread(whole.half(), 0)), "float16"),
        (lambda: trilith.solve_spd(a, b[1:]), rf"B has shape \({n - 1}, 1\)"),
        (lambda: trilith.cholesky(a, out=whole), "out is a Tensor, but the result is a DTensor"),
        (lambda: trilith.solve_spd(a, DTensor.from_local(b, other_mesh)), "B is on .* but the matrix is on"),
        # Each of these is wrong on only some ranks.
        (lambda: trilith.cholesky(joined(uneven, (n, n), 0)), rf"on rank 0, the share of A has shape \(5, {n}\)"),
        (lambda: trilith.cholesky(DTensor.from_local(uneven, MESH, [Shard(0)])), "the same call"),
        (shifted, f"on rank {RANKS - 1}, out overlaps A"),
        (lambda: trilith.cholesky(a, upper=is_last), f"rank {RANKS - 1} calls .*upper=True"),
        (lambda: trilith.solve_spd(a, b.float() if is_last else b), "float32 .* but rank 0"),
        (lambda: trilith.solve_spd(a, b.to("meta") if is_last else b), f"on rank {RANKS - 1}, B is on meta, but"),
        (lambda: trilith.solve_spd(a, None if is_last else b), "B=None"),
        (lambda: trilith.solve_spd(a, b.clone().requires_grad_(is_last)), "with a gradient"),
        (lambda: (trilith.logdet_spd if is_last else trilith.cholesky)(a), "calls logdet_spd"),
    ]:
        with pytest.raises(trilith.ArgumentError, match=message):
            call()
    torch.testing.assert_close(local(trilith.logdet_spd(a)), whole.cpu().logdet())


def check_a_plain_tensor_that_differs_among_ranks_is_refused():
    n, is_last = 4 * RANKS, RANK == RANKS - 1
    whole = damped_gram(n=n).to(DEVICE)
    a, b = spread(whole, 0), normal(n, 2).to(DEVICE)
    one_hot = torch.eye(n, dtype=b.dtype, device=DEVICE)[int(is_last)]
    changes = [b.flip(0), b.flip(1), 2 * b, b + 1e-9 * one_hot[:, None], b.masked_fill(b == b[0, 0], math.nan)]
    for call in [
        *(partial(trilith.solve_spd, a, changed if is_last else b) for changed in changes),
        partial(trilith.solve_spd, a, torch.stack([one_hot, one_hot + math.inf], 1)),
        partial(trilith.solve_spd, a, one_hot.new_full((n,), math.nan if is_last else 0)),
        partial(trilith.cholesky_solve, 1e308 * one_hot[:, None], a),
        partial(trilith.gaussian_log_prob, one_hot, a),
        partial(trilith.gaussian_log_prob, one_hot, a, mean=b[:, 0]),
        partial(trilith.gaussian_log_prob, b[:, 0], a, mean=one_hot),
    ]:
        with pytest.raises(trilith.ArgumentError, match=f"other values on rank {RANKS - 1}"):
            call()
    rounded = b.nextafter(2 * b).mT.contiguous().mT if is_last else b
    torch.testing.assert_close(local(trilith.solve_spd(a, rounded)), torch.linalg.solve(whole, b).cpu())
    assert local(trilith.solve_spd(a, b.masked_fill(b == b[0, 0], math.inf))).isfinite().all(0).tolist() == [0, 1]
    assert not local(trilith.solve_spd(a, 0 * b)).any()


def check_a_panel_travels_while_the_last_is_applied():
    events, start, update = [], grid.Grid.start_broadcast, cholesky.update

    def started(*arguments):
        work = start(*arguments)
        events.append("(")
        return mock.Mock(wait=lambda: (work.wait(), events.append(")")))

    def updated(*arguments):
        events.append("u")
        update(*arguments)

    with mock.patch.object(grid.Grid, "start_broadcast", started), mock.patch.object(cholesky, "update", updated):
        trilith.cholesky(spread(damped_gram(n=4 * RANKS * WIDTH), 0))
    history = "".join(events)
    assert history.count("(") == 4 * RANKS
    assert history.count("u") == 2 * (4 * RANKS - 1)  # the same on every rank
    assert re.sub(r"\(u*\)", "", history) == "u" * (4 - (RANK == 0))  # only each panel's last update is exposed


def check_the_contract():
    """In float32. A GPU has the panels that it would choose."""
    n, width = (1700, 512) if DEVICE == "cuda" else (150, 16)
    for kind in ("rbf 1-D, noise 1e-2", "rbf 8-D", "rows over 24 decades"):
        a, limit = mirrored(HARD[kind](n)).float(), bounds.c_for(n, is_random=True)
        with panels_of(width):
            cut_factor = trilith.cholesky(spread(a, 0))
            factor = gathered(cut_factor)
            assert bounds.cholesky(factor, a) <= limit, kind
            for b in (torch.randn(n, 1), torch.randn(n, width // 2)):
                x = gathered(trilith.solve_triangular(cut_factor, spread(b, 0), upper=False))
                assert bounds.triangular_solve(x, factor, b) <= limit, kind
                x = gathered(trilith.solve_spd(spread(a, 1), spread(b, 0)))
                assert bounds.cholesky_solve(x, factor, b, a) <= limit, kind


def check_meshes_of_some_ranks_and_in_another_order():
    if DEVICE == "cuda":  # new groups might be NCCL's
        return
    whole = damped_gram(n=2 * RANKS)
    cut = partial(distribute_tensor, whole, placements=[Shard(0)], src_data_rank=None)
    backwards, all_but_one = DeviceMesh(DEVICE, list(range(RANKS))[::-1]), list(range(1, RANKS))
    with pytest.raises(trilith.ArgumentError, match="need the order of their process groups"):
        trilith.cholesky(cut(backwards))
    a = cut(DeviceMesh(DEVICE, all_but_one))
    if RANK in all_but_one:
        torch.testing.assert_close(local(trilith.logdet_spd(a)), whole.logdet())
    else:
        with pytest.raises(trilith.ArgumentError, match="rank 0 is calling"):
            trilith.logdet_spd(a)


def check_with_dtensor_s_own_operators():
    """They redistribute gradients, sums that are still partial, and what a second axis of the mesh cuts."""
    if DEVICE == "cuda":
        return
    a, b = damped_gram(n=12), normal(12, 2)
    cut, plain = spread(a, 0).requires_grad_(), a.clone().requires_grad_()
    trilith.cholesky(cut).full_tensor().square().sum().backward()
    trilith.cholesky(plain).square().sum().backward()
    torch.testing.assert_close(cut.grad.full_tensor(), plain.grad)
    partial_sum = DTensor.from_local(b / RANKS, MESH, [Partial()])
    torch.testing.assert_close(trilith.solve_spd(cut, partial_sum).full_tensor(), torch.linalg.solve(a, b))
    if RANKS == 4:
        mesh = init_device_mesh("cpu", (2, 2))
        for placements in ([Replicate(), Shard(0)], [Shard(1), Replicate()], [Shard(0), Shard(1)]):
            cut = DTensor.from_local(a, mesh).redistribute(placements=placements)
            x = trilith.solve_spd(cut, DTensor.from_local(b, mesh).redistribute(placements=[Shard(1), Shard(0)]))
            torch.testing.assert_close(x.full_tensor(), torch.linalg.solve(a, b))


def check_a_bad_call_raises_all_over_a_mesh_of_two_axes():
    if (RANKS, DEVICE) != (4, "cpu"):
        return
    mesh, whole, b, is_last = init_device_mesh("cpu", (2, 2)), damped_gram(n=8), normal(8, 1), RANK == 3
    rows, columns = (
        distribute_tensor(whole, mesh, placements, src_data_rank=None)
        for placements in ([Replicate(), Shard(0)], [Shard(1), Replicate()])
    )
    for call, message in [
        (lambda: trilith.cholesky(rows, upper=is_last), "rank 3 calls .*upper=True"),
        (lambda: trilith.solve_spd(columns, b.to("meta") if RANK == 1 else b), "on rank 1, B is on meta"),
        (lambda: trilith.solve_spd(rows, b[RANK // 2 :]), r"rank 2 calls .*\(7, 1\)"),
        (lambda: trilith.solve_spd(rows, b + RANK // 2), "other values on rank 2"),
        (lambda: trilith.cholesky(columns if is_last else rows), "rank 3 calls"),
    ]:
        with pytest.raises(trilith.ArgumentError, match=message):
            call()
    torch.testing.assert_close(local(trilith.solve_spd(rows, b)), torch.linalg.solve(whole, b))


if DEVICE == "cuda":
    torch.cuda.set_device(0)
torch.set_num_threads(1 if DEVICE == "cpu" else 4)
distributed.init_process_group("gloo", timeout=timedelta(minutes=4))
RANK, RANKS = distributed.get_rank(), distributed.get_world_size()
MESH = DeviceMesh.from_group(distributed.group.WORLD, DEVICE)
torch.manual_seed(0)
for title, check in list(globals().items()):
    if title.startswith("check_"):
        began = time.perf_counter()
        with panels_of(WIDTH):
            check()
        if RANK == 0:
            sys.stderr.write(f"{title}: {time.perf_counter() - began:.1f} s\n")
distributed.barrier()
distributed.destroy_process_group()
sys.stdout.write("passed\n")
