"""A call like an earlier one goes straight to its programs, and gives what a first call would."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
from rules.calls import assert_same_bits
from rules.catalogue import for_entries
from support.plans import forget_plans

import trilith
from trilith import nn
from trilith._torch import operation
from trilith._torch.call_cache import cached


@pytest.mark.usefixtures("emulator")
@pytest.mark.parametrize("has_out", [False, True], ids=["new", "out"])
@for_entries()
def test_a_repeat_has_a_first_call_s_bits_and_layouts(entry, has_out):
    first, second = (entry.call().with_out() if has_out else entry.call() for _ in range(2))
    first()
    repeated = second.clone().outcome()
    forget_plans()
    fresh = second.clone().outcome()
    assert_same_bits(repeated, fresh)
    assert [x.stride() for x in repeated] == [x.stride() for x in fresh]


def is_one_program(entry, has_out):
    """The others wait for the GPU, copy, take lists, or end in PyTorch's own operators."""
    return not (
        entry.waits
        or entry.name.startswith(("gemm_batched", "inverse_", "logdet", "gaussian", "quantize", "det", "slogdet"))
        or entry.function in (trilith.lu, trilith.lstsq, trilith.pinv, trilith.polar)
        or entry.function is trilith.svd_ex  # on the CPU, Vh is copied
        or (has_out and entry.is_spectral)
        or (has_out and entry.function in (nn.add_, nn.add_positions_, nn.euler_step_))
        or (has_out and entry.name in ("solve_ex", "inv_ex", "lu_solve", "qr", "geqrf", "householder_product", "ormqr"))
    )


@pytest.mark.usefixtures("recorder")
@pytest.mark.parametrize("has_out", [False, True], ids=["new", "out"])
@for_entries()
def test_a_repeat_skips_the_driver(entry, has_out):
    if not is_one_program(entry, has_out):
        pytest.skip("its operations are cached one by one")
    call = entry.call().with_out() if has_out else entry.call()
    call.clone()()
    with (
        mock.patch.object(operation.Operation, "named", None),
        mock.patch.object(operation.Operation, "__call__", None),
    ):
        call.clone()()


def test_a_float_that_is_given_twice_is_followed_in_each_place(device):
    x = torch.arange(8.0, device=device)
    for eps, scale in [(half := 0.5, half), (0.5, 0.25), (4.0, 0.25), (half, half), (0.25, 4.0)]:
        expected = x / (x.square().mean() + eps).sqrt() / scale
        torch.testing.assert_close(nn.rms_norm(x, eps=eps, out_scale=scale), expected)


@pytest.mark.parametrize("eps", [-0.5, 0.0, 1e-60, torch.inf, torch.nan])
def test_a_float_is_still_checked(device, eps):
    x = torch.ones(8, device=device)
    nn.rms_norm(x, eps=0.5)
    with pytest.raises(ValueError, match="eps is"):
        nn.rms_norm(x, eps=eps)


def test_a_view_inside_an_argument_follows_that_argument(device):
    table = torch.tensor([[1.0, 0]], device=device)
    for position in (1, 2, 1, 2):
        qkv, keys, values = torch.randn(1, 6, device=device), *torch.zeros(2, 4, 2, device=device)
        nn.rope_cache(qkv, table, keys, values, heads=1, position=position)
        expected = torch.zeros(4, 4, device=device).index_copy(0, torch.tensor([position], device=device), qkv[:, 2:])
        assert torch.equal(torch.cat([keys, values], 1), expected)


def test_only_the_output_counts_as_written_and_is_returned(device):
    x = torch.randn(8, device=device)
    for out in (x, x.data, x.data, x, x.data):
        versions = x._version, out._version
        assert nn.gelu(out=out, x=x) is out
        assert (x._version, out._version) == (versions[0] + (out is x), versions[1] + 1)


def test_a_view_that_starts_at_another_argument_is_not_taken_for_that(device):
    qkv, table = torch.randn(2, 6, device=device), torch.tensor([[1.0, 0]] * 2, device=device)
    shared, (keys, values) = torch.zeros(12, 2, device=device), torch.zeros(2, 8, 2, device=device)
    for caches in ((shared[:8], shared[4:]), (keys, values)):
        nn.rope_cache(qkv, table, *caches, heads=1, position=4)
    assert torch.equal(torch.cat([keys, values], 1)[4:6], qkv[:, 2:])


def test_an_array_that_can_be_hashed_is_no_option(device):
    @dataclass(eq=False)
    class Wrapped:
        tensor: torch.Tensor

        def __dlpack__(self, **options):
            return self.tensor.__dlpack__(**options)

        def __dlpack_device__(self):
            return self.tensor.__dlpack_device__()

    a, b = torch.randint(9, (2, 4, 4), device=device).float()
    wrapped = Wrapped(a)
    for left in (a, b):
        assert torch.equal(trilith.matmul(left, wrapped), left @ a)


IN_PLACE = {
    "result": lambda a, out: trilith.cholesky_ex(a).L.mul_(2),
    "output": lambda a, out: trilith.matmul(a, a, out=out).mul_(2),
    "between": lambda a, out: trilith.cholesky_solve(a, trilith.cholesky_ex(a).L.mul_(0.5**0.5)),
}


@pytest.mark.parametrize("name", IN_PLACE)
def test_pytorch_s_work_in_place_is_not_left_out(device, name):
    function, a = cached(IN_PLACE[name]), torch.eye(4, device=device)
    for _ in range(3):
        torch.testing.assert_close(function(a, torch.empty_like(a)), 2 * a)


def test_threads_record_and_repeat_side_by_side(recorder):
    def shapes_of(size):
        a = torch.empty(size, size)
        return [trilith.solve_spd_ex(a, a[:, :1]).result.shape for _ in range(20)]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(shapes_of, range(1, 9))) == [[(size, 1)] * 20 for size in range(1, 9)]
