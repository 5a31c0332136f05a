"""Each rerouted operator answers as PyTorch's own does: values, strides, outputs and errors."""

import contextlib
from functools import partial

import pytest
import torch
from rules.draws import Draw, Sizes
from support.matrices import damped_gram
from support.signs import with_settled_signs
from torch.utils.flop_counter import FlopCounterMode

from trilith import accelerate

N = 12


def spd(*batch, to):
    return damped_gram(*batch, n=N, damping=1).to(**to)


def factor(*batch, to):
    """Made of other operators, so that it adds no rerouted call. The unused triangle is not zero."""
    return spd(*batch, to=to) + 2 * torch.eye(N, **to)


def spread(*batch, to):
    return Draw(Sizes(batch, n=N), to["dtype"]).spread(1).to(to["device"])


def calls_for(**to):
    """By name: the operator, and a function of `out=` that calls it on new inputs."""
    random = partial(torch.randn, **to)
    linalg = torch.linalg
    return {
        "cholesky_ex": ("linalg.cholesky_ex", lambda **out: linalg.cholesky_ex(spd(2, to=to), **out)),
        "cholesky, upper": ("linalg.cholesky_ex", lambda **out: linalg.cholesky(spd(to=to).triu(), upper=True, **out)),
        "solve_triangular": (
            "linalg.solve_triangular",
            lambda **out: linalg.solve_triangular(factor(to=to), random(2, N, 3), upper=False, **out),
        ),
        "solve_triangular, right": (
            "linalg.solve_triangular",
            lambda **out: linalg.solve_triangular(
                factor(2, to=to).mT, random(3, N), upper=True, left=False, unitriangular=True, **out
            ),
        ),
        "cholesky_solve": (
            "cholesky_solve",
            lambda **out: torch.cholesky_solve(random(2, N, 3), factor(to=to).tril(), **out),
        ),
        "cholesky_solve, upper": (
            "cholesky_solve",
            lambda **out: torch.cholesky_solve(random(N, 1), factor(to=to).triu(), upper=True, **out),
        ),
        "cholesky_inverse": ("cholesky_inverse", lambda **out: torch.cholesky_inverse(factor(2, to=to).tril(), **out)),
        "cholesky_inverse, upper": (
            "cholesky_inverse",
            lambda **out: torch.cholesky_inverse(factor(to=to).triu(), True, **out),
        ),
        "lu_factor_ex": ("linalg.lu_factor_ex", lambda **out: linalg.lu_factor_ex(factor(2, to=to).flip(1), **out)),
        "inv_ex": ("linalg.inv_ex", lambda **out: linalg.inv_ex(factor(2, to=to).flip(1), **out)),
        "inv": ("linalg.inv_ex", lambda **out: linalg.inv(factor(to=to).flip(0).mT, **out)),
        "qr": ("linalg.qr", lambda **out: linalg.qr(random(2, N, 3), **out)),
        "qr, complete": ("linalg.qr", lambda **out: linalg.qr(random(N, 3), "complete", **out)),
        "qr, R alone": ("linalg.qr", lambda **out: linalg.qr(random(3, N), "r", **out)),
        "geqrf": ("geqrf", lambda **out: torch.geqrf(random(2, N, 3), **out)),
        "householder_product": (
            "linalg.householder_product",
            lambda **out: linalg.householder_product(random(4, N, 3) / N, random(4, 2), **out),
        ),
        "ormqr": (
            "ormqr",
            lambda **out: torch.ormqr(random(4, N, 3) / N, random(4, 3), random(4, 2, N), False, True, **out),
        ),
        "eigh": ("linalg.eigh", lambda **out: linalg.eigh(spread(2, to=to).triu(), "U", **out)),
        "eigvalsh": ("linalg.eigh", lambda **out: linalg.eigvalsh(random(N, N), **out)),
        "svd": ("linalg.svd", lambda **out: linalg.svd(spread(2, to=to), **out)),
        "svd, reduced": ("linalg.svd", lambda **out: linalg.svd(spread(to=to)[:5], False, **out)),
        "svdvals": ("linalg.svd", lambda **out: linalg.svdvals(random(2, N, 3), **out)),
        "mm": ("mm", lambda **out: torch.mm(random(5, N), random(7, N).T, **out)),
        "bmm": ("bmm", lambda **out: torch.bmm(random(2, 5, N), random(N, 7).expand(2, N, 7), **out)),
        "addmm": ("addmm", lambda **out: torch.addmm(random(7), random(5, N), random(N, 7), alpha=-2, beta=0.5, **out)),
        "baddbmm": (
            "baddbmm",
            lambda **out: torch.baddbmm(random(2, 7, 5).mT, random(2, 5, N), random(2, N, 7), alpha=0.3, beta=2, **out),
        ),
    }


def like(result, make):
    return tuple(map(make, result)) if isinstance(result, tuple) else make(result)


def steps_of(result):
    """The strides that matter."""
    return like(result, lambda x: [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1])


OUTS = {
    "new": None,
    "empty out": lambda x: x.new_empty(0),
    "row-major out": lambda x: x.new_empty(x.shape),
    "strided out": lambda x: x.new_empty(*x.shape, 2)[..., 0],
}


@pytest.mark.parametrize("out", OUTS)
@pytest.mark.parametrize("name", calls_for())
def test_values_and_strides_are_pytorch_s(both_ways, device, dtype, name, out):
    operator, call = calls_for(device=device, dtype=dtype)[name]
    example = call()

    def program():
        if OUTS[out] is None:
            return call()
        given = like(example, OUTS[out])
        call(out=given)
        return given

    ours, stock, rerouted = both_ways(program)
    settled = [with_settled_signs(name.partition(",")[0], each) for each in (ours, stock)]
    torch.testing.assert_close(*settled, rtol=1e-4, atol=100 * torch.finfo(dtype).eps)
    assert steps_of(ours) == steps_of(stock)
    is_left_alone = "mm" in operator and dtype == torch.float64
    assert rerouted == ({} if is_left_alone else {f"torch.{operator}": 1})


THROUGH_LU = {
    "solve": lambda a: torch.linalg.solve(a, a[..., :2].cos()),
    "solve, from the right": lambda a: torch.linalg.solve(a.mT, a[:, :2].cos(), left=False),
    "det": torch.linalg.det,
    "slogdet": lambda a: torch.linalg.slogdet(a).logabsdet,
    "lu": lambda a: torch.linalg.lu(a).U,
    "lu_factor": lambda a: torch.linalg.lu_factor(a).LU,
}


def rerouted_with_pytorch_s_values_and_gradients(both_ways, device, function):
    def program():
        a = torch.randn(3, N, N, dtype=torch.float64, device=device, requires_grad=True)
        result = function(a)
        return result, *torch.autograd.grad(result.sin().sum(), a)

    ours, stock, rerouted = both_ways(program)
    torch.testing.assert_close(ours, stock, rtol=1e-6, atol=1e-6)
    return rerouted


@pytest.mark.parametrize("name", THROUGH_LU)
def test_what_pytorch_makes_of_lu_has_its_values_and_gradients(both_ways, device, name):
    rerouted = rerouted_with_pytorch_s_values_and_gradients(both_ways, device, THROUGH_LU[name])
    assert rerouted["torch.linalg.lu_factor_ex"] == 1


THROUGH_SPECTRA = {
    "eigh": lambda a: torch.linalg.eigh(a + a.mT).eigenvectors.square(),
    "eigvalsh": lambda a: torch.linalg.eigvalsh(a + a.mT),
    "svd": lambda a: torch.linalg.svd(a[:, :5]).U.square(),
    "torch.svd": lambda a: torch.svd(a[..., :5]).V.square(),
    "pinv": lambda a: torch.linalg.pinv(a[:, :5]),
    "pinv by eigh": lambda a: torch.linalg.pinv(a + a.mT, hermitian=True),
    "nuclear norm": lambda a: torch.linalg.matrix_norm(a, "nuc"),
    "cond": torch.linalg.cond,
}


@pytest.mark.parametrize("name", THROUGH_SPECTRA)
def test_what_pytorch_makes_of_spectra_has_its_values_and_gradients(both_ways, device, name):
    rerouted = rerouted_with_pytorch_s_values_and_gradients(both_ways, device, THROUGH_SPECTRA[name])
    assert rerouted == {"torch.linalg.eigh" if "eig" in name else "torch.linalg.svd": 1}


@pytest.mark.parametrize("function", [torch.linalg.eigh, torch.linalg.eigvalsh, torch.linalg.svd, torch.linalg.svdvals])
def test_a_spectrum_that_fails_is_answered_by_pytorch_and_the_next_is_rerouted(both_ways, device, function):
    def program():
        a = torch.eye(N, device=device)
        try:
            answer = repr(function(torch.stack([a, a / 0])))
        except RuntimeError as error:
            answer = type(error), str(error)
        function(a)
        return answer

    ours, stock, rerouted = both_ways(program)
    assert ours == stock
    assert rerouted.total() == 1


def test_a_named_driver_is_pytorch_s(both_ways, device):
    def program():
        with contextlib.suppress(RuntimeError):  # the CPU has no drivers
            return torch.linalg.svdvals(torch.randn(N, N, device=device), driver="gesvd").tolist()

    ours, stock, rerouted = both_ways(program)
    assert (ours, rerouted) == (stock, {})


def test_an_output_may_be_the_input(both_ways, device):
    def program():
        h, b = spd(to={"device": device, "dtype": torch.float32}), torch.randn(N, N, device=device)
        torch.linalg.cholesky_ex(h, out=(h, torch.empty((), dtype=torch.int32, device=device)))
        torch.linalg.solve_triangular(h, b, upper=False, out=b)
        torch.cholesky_solve(b, h, out=b)
        torch.cholesky_inverse(h, out=h)
        torch.addmm(b, h, h, out=b)
        return h, b

    ours, stock, rerouted = both_ways(program)
    torch.testing.assert_close(ours, stock)
    assert rerouted.total() == 5


@pytest.mark.parametrize("shape", [(), (7,), (5, 1), (5, 7), (2, 1, 1), (1, 5, 7), (2, 5, 7)])
def test_baddbmm_s_addend_broadcasts(both_ways, device, shape):
    random = partial(torch.randn, device=device)
    ours, stock, rerouted = both_ways(lambda: torch.baddbmm(random(shape), random(2, 5, N), random(2, N, 7)))
    torch.testing.assert_close(ours, stock)
    assert rerouted == {"torch.baddbmm": 1}


@pytest.mark.parametrize("name", ["addmm", "baddbmm", "addmm_", "baddbmm_"])
def test_each_call_has_its_own_factors_and_a_beta_of_zero_leaves_out_nan(both_ways, device, name):
    factors = [(2.0, 3.0), (0.5, 4.0), (2.0, 0.0), (3.0, 0.0), (1, 0), (-1.0, 1.0), (1.0, -2.0), (2.0, 3.0)]

    def program():
        results, shape = [], (2, N, N) if "baddbmm" in name else (N, N)
        for alpha, beta in factors:
            c, a, b = (torch.randn(shape, device=device) for _ in range(3))
            c[..., 0, 0] = torch.nan
            results += getattr(c, name)(a, b, alpha=alpha, beta=beta), c
        return results

    ours, stock, rerouted = both_ways(program)
    torch.testing.assert_close(ours, stock, equal_nan=True, rtol=1e-5, atol=1e-5)
    assert rerouted.total() == len(factors)


def test_an_update_in_place_has_pytorch_s_gradients(both_ways, device):
    def program():
        c, a, b = leaves = [torch.randn(2, N, N, device=device, requires_grad=True) for _ in range(3)]
        total = (2 * c).baddbmm_(a, b, beta=0.5)
        total[1].addmm_(a[0], b[1], alpha=3)
        return torch.autograd.grad(total.square().mean(), leaves)

    ours, stock, rerouted = both_ways(program)
    torch.testing.assert_close(ours, stock)
    assert rerouted["torch.Tensor.addmm_"] == rerouted["torch.Tensor.baddbmm_"] == 1


PASSED_ON = {
    "complex": lambda a: torch.linalg.cholesky(a.cfloat()),
    "no matrices": lambda a: torch.linalg.cholesky_ex(a.expand(0, N, N)),
    "no right-hand sides": lambda a: torch.cholesky_solve(a[:, :0], a),
    "LU of a rectangle": lambda a: torch.linalg.lu_factor_ex(a[1:]),
    "complex singular values": lambda a: torch.linalg.svdvals(a.cfloat()),
    "bfloat16": lambda a: a.bfloat16() @ a.bfloat16(),
    "alpha of zero": lambda a: torch.addmm(a, a, a, alpha=0),
    "a beta that float32 rounds to zero": lambda a: torch.baddbmm(a, a[None], a[None], beta=1e-60),
    "sparse": lambda a: torch.mm(a.to_sparse(), a),
}


@pytest.mark.parametrize("name", PASSED_ON)
def test_what_is_not_supported_is_passed_on(both_ways, device, name):
    ours, stock, rerouted = both_ways(lambda: PASSED_ON[name](spd(to={"device": device, "dtype": torch.float32})))
    torch.testing.assert_close(ours, stock)
    assert not rerouted


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_an_output_of_another_shape_is_resized_by_pytorch(both_ways, device):
    a = torch.eye(N, device=device)
    ours, stock, _ = both_ways(lambda: torch.linalg.solve_triangular(2 * a, a, upper=True, out=a.new_empty(3)))
    assert torch.equal(ours, stock)


def test_a_lazily_negated_view_keeps_its_sign(both_ways, device):
    def program():
        a, b = factor(to={"device": device, "dtype": torch.float32}), torch.randn(N, 3, device=device)
        pairs = (torch._neg_view(a), b), (a, torch._neg_view(b))
        return [torch.linalg.solve_triangular(*pair, upper=False) for pair in pairs]

    ours, stock, _ = both_ways(program)
    torch.testing.assert_close(ours, stock)


REFUSED = {
    "not square": lambda a: torch.linalg.cholesky(a[1:]),
    "a vector": lambda a: torch.linalg.cholesky_ex(a[0]),
    "integers": lambda a: torch.linalg.cholesky_ex(a.int()),
    "not positive definite": lambda a: torch.linalg.cholesky(torch.stack([a, -a])),
    "singular": lambda a: torch.linalg.inv(torch.stack([a, 0 * a])),
    "singular, in a solve": lambda a: torch.linalg.solve(torch.stack([a, 0 * a]), a[0]),
    "check_errors of LU": lambda a: torch.linalg.lu_factor_ex(0 * a, check_errors=True),
    "the inverse of a vector": lambda a: torch.linalg.inv_ex(a[0]),
    "check_errors": lambda a: torch.linalg.cholesky_ex(-a, check_errors=True),
    "info of another type": lambda a: torch.linalg.cholesky_ex(a, out=(a.clone(), a.new_empty(()))),
    "sizes that differ": lambda a: torch.linalg.solve_triangular(a, a[1:], upper=False),
    "a vector to solve for": lambda a: torch.linalg.solve_triangular(a, a[0], upper=False),
    "a vector to solve for with a factor": lambda a: torch.cholesky_solve(a[0], a),
    "types that differ": lambda a: torch.cholesky_solve(a.double(), a),
    "a factor that is not square": lambda a: torch.cholesky_inverse(a[1:]),
    "eigh of a rectangle": lambda a: torch.linalg.eigh(a[1:]),
    "a triangle that is neither": lambda a: torch.linalg.eigvalsh(a, "X"),
    "the SVD of a vector": lambda a: torch.linalg.svd(a[0]),
    "singular values into integers": lambda a: torch.linalg.svdvals(a, out=a.new_empty(0, dtype=torch.int32)),
    "mm of a batch": lambda a: torch.mm(a[None], a),
    "mm of sizes that differ": lambda a: torch.mm(a, a[1:]),
    "bmm of batches that differ": lambda a: torch.bmm(a[None], a.expand(2, N, N)),
    "an addend of another type": lambda a: torch.addmm(a.double(), a, a),
    "an addend of another shape": lambda a: torch.addmm(a[1:], a, a),
    "baddbmm of four dimensions": lambda a: torch.baddbmm(a, a[None], a[None, None]),
    "baddbmm of batches that differ": lambda a: torch.baddbmm(a, a[None], a.expand(2, N, N)),
    "an addend with a larger batch": lambda a: torch.baddbmm(a.expand(2, N, N), a[None], a[None], beta=0),
    "baddbmm of types that differ": lambda a: torch.baddbmm(a, a[None], a[None].double()),
    "a complex alpha": lambda a: torch.baddbmm(a, a[None], a[None], alpha=1j),
    "an alpha beyond float32": lambda a: torch.baddbmm(a, a[None], a[None], alpha=1e60),
    "an update of too small a tensor": lambda a: a[:1].clone().addmm_(a, a),
    "an update of too small a batch": lambda a: a.clone().baddbmm_(a[None], a[None]),
    "an inverse into integers": lambda a: torch.cholesky_inverse(a, out=a.new_empty(0, dtype=torch.int32)),
    "out= with a gradient": lambda a: torch.cholesky_inverse(a.clone().requires_grad_(), out=a),
}


@pytest.mark.parametrize("name", REFUSED)
def test_errors_are_pytorch_s_own(both_ways, device, name):
    def program():
        with pytest.raises(RuntimeError) as refusal:
            REFUSED[name](torch.eye(N, device=device))
        return refusal.type, str(refusal.value)

    ours, stock, _ = both_ways(program)
    assert ours == stock


def whiten(a, b):
    return torch.linalg.solve_triangular(torch.linalg.cholesky(a), b, upper=False).square().sum()


def in_inference_mode(a, b):
    with torch.inference_mode():
        return whiten(a.clone(), b)


def in_forward_mode(a, b):
    forward = torch.autograd.forward_ad
    with forward.dual_level():
        return forward.unpack_dual(whiten(forward.make_dual(a, a), b)).tangent


def under_a_dispatch_mode(a, b):
    with FlopCounterMode(display=False):
        return whiten(a, b)


def twice_backward(a, b):
    (gradient,) = torch.autograd.grad(whiten(a.requires_grad_(), b), a, create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), a)


def under_autocast(a, b):
    with torch.autocast(a.device.type):
        return whiten(a, b)


CALLERS = {
    "backward": lambda a, b: torch.autograd.grad(whiten(a.requires_grad_(), b.requires_grad_()), (a, b)),
    "twice backward": twice_backward,
    "forward mode": in_forward_mode,
    "vmap of grad": lambda a, b: torch.vmap(torch.func.grad(whiten), (0, None))(torch.stack([a, 2 * a]), b),
    "jvp": lambda a, b: torch.func.jvp(whiten, (a, b), (a, b + 1)),
    "inference mode": in_inference_mode,
    "dispatch mode": under_a_dispatch_mode,
    "autocast": under_autocast,
    "compile": lambda a, b: torch.compile(whiten, fullgraph=True, backend="aot_eager")(a, b),
}


@pytest.mark.parametrize("name", CALLERS)
def test_pytorch_s_machinery_reaches_the_overrides(both_ways, device, name):
    to = {"device": device, "dtype": torch.float64}
    ours, stock, rerouted = both_ways(lambda: CALLERS[name](spd(to=to), torch.randn(N, 2, **to)))
    torch.testing.assert_close(ours, stock)
    assert rerouted["torch.linalg.cholesky_ex"] == 1
    assert rerouted["torch.linalg.solve_triangular"] >= (4 if "backward" in name else 1)


def test_pytorch_s_solves_give_nan_where_a_pivot_overflows(dropin_device):
    a = 3e38 * torch.tensor([[1.0, 1], [-1, 1]], device=dropin_device)
    with accelerate():
        results = torch.linalg.solve(a, a[0]), torch.linalg.lu_solve(*torch.linalg.lu_factor(a), a), torch.linalg.inv(a)
    assert all(x.isnan().all() for x in results)
