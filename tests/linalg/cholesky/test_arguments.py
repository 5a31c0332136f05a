import numpy as np
import pytest
import torch
from support.matrices import damped_gram

import trilith


def eye():
    return torch.eye(4)


def int32(*shape):
    return torch.zeros(shape, dtype=torch.int32)


REFUSALS = [
    (lambda: trilith.cholesky([[1.0]]), TypeError, "A is a list"),
    (lambda: trilith.cholesky(torch.ones(4)), RuntimeError, r"A has shape \(4,\), but must have at least 2"),
    (lambda: trilith.cholesky(torch.ones(4, 3)), RuntimeError, r"A has shape \(4, 3\), but must be .* square"),
    (lambda: trilith.cholesky(eye().half()), NotImplementedError, "A is torch.float16, but torch.float32 or"),
    (lambda: trilith.cholesky(eye().cfloat()), NotImplementedError, "A is torch.complex64"),
    (lambda: trilith.cholesky(eye().int()), NotImplementedError, "A is torch.int32"),
    (lambda: trilith.cholesky(eye().to_sparse()), NotImplementedError, "A is a sparse"),
    (lambda: trilith.cholesky(np.eye(2).astype(">f8")), ValueError, "A cannot be shared through DLPack"),
    (lambda: trilith.cholesky(eye(), upper="L"), TypeError, "upper is 'L', but True or False"),
    (lambda: trilith.cholesky_ex(eye(), check_errors=1), TypeError, "check_errors is 1"),
    (lambda: trilith.cholesky(eye(), precision="tf32"), ValueError, "precision is 'tf32'"),
    (lambda: trilith.cholesky(eye(), out=eye().double()), RuntimeError, "out is torch.float64, but the result"),
    (lambda: trilith.cholesky(eye(), out=torch.eye(3)), RuntimeError, r"out has shape \(3, 3\)"),
    (lambda: trilith.cholesky(eye(), out=eye().to("meta")), RuntimeError, "out is on meta"),
    (lambda: trilith.cholesky(eye(), out=torch.ones(4).expand(4, 4)), RuntimeError, "an address of its own"),
    (lambda: trilith.cholesky(a := eye(), out=a.mT), RuntimeError, "out overlaps A"),
    (lambda: trilith.cholesky((a := torch.eye(5))[:4, :4], out=a[1:, 1:]), RuntimeError, "out overlaps A"),
    (lambda: trilith.cholesky(eye().requires_grad_(), out=eye()), RuntimeError, "a derivative is wanted"),
    (lambda: trilith.cholesky(eye(), out=np.broadcast_to(eye().numpy(), (4, 4))), ValueError, "out is an immutable"),
    (lambda: trilith.cholesky(eye(), out=eye().numpy()[::-1]), ValueError, "out has a negative stride"),
    (lambda: trilith.cholesky_ex(eye(), out=eye()), TypeError, r"a pair \(L, info\) is needed"),
    (lambda: trilith.cholesky_ex(eye(), out=(eye(), int32().long())), RuntimeError, r"out\[1\] is torch.int64"),
    (lambda: trilith.cholesky_ex(eye(), out=(eye(), int32(2))), RuntimeError, r"out\[1\] has shape \(2,\)"),
    (lambda: trilith.cholesky_ex(eye(), out=(f := eye(), f.view(torch.int32)[0, 0])), RuntimeError, r"overlaps out\[0"),
    (lambda: trilith.cholesky(a := eye(), out=a[1:1]), RuntimeError, "out is an empty view"),
    (lambda: trilith.cholesky(eye(), out=np.empty(0, "f4")), RuntimeError, "out is an empty view"),
]


@pytest.mark.parametrize(("call", "pytorch_s_type", "message"), REFUSALS, ids=[row[2] for row in REFUSALS])
def test_a_bad_argument_is_refused_before_any_launch(emulator, call, pytorch_s_type, message):
    with pytest.raises(trilith.ArgumentError, match=message) as caught:
        call()
    assert isinstance(caught.value, pytorch_s_type)
    assert emulator.launches == []


def test_numpy_arrays_are_shared(emulator):
    array = damped_gram(n=6).numpy()
    expected = np.linalg.cholesky(array)
    factor = trilith.cholesky(array, out=array)
    assert factor.data_ptr() == array.ctypes.data
    np.testing.assert_allclose(array, expected)


def test_numpy_arrays_that_are_reversed_or_read_only(emulator):
    array = damped_gram(2, n=6).numpy()[::-1, ::-1, ::-1]
    array.flags.writeable = False
    np.testing.assert_allclose(trilith.cholesky(array), np.linalg.cholesky(array))


@pytest.mark.gpu
def test_cupy_arrays():
    cupy = pytest.importorskip("cupy")
    a = damped_gram(n=40).cuda()
    array = cupy.asarray(a.clone())
    torch.testing.assert_close(trilith.cholesky(array[::-1, ::-1]), torch.linalg.cholesky(a.flip(0, 1)))
    trilith.cholesky(array, out=array)
    torch.testing.assert_close(torch.from_dlpack(array), torch.linalg.cholesky(a))


def test_autograd_learns_that_an_output_was_overwritten(any_device):
    weight, out = torch.ones(3, 3, device=any_device, requires_grad=True), torch.ones(3, 3, device=any_device)
    loss = (weight * out).sum()
    trilith.cholesky(torch.eye(3, device=any_device), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_mode(any_device):
    with torch.inference_mode():
        a = 4 * torch.eye(3, device=any_device)
        assert trilith.cholesky(a, out=a).diagonal().tolist() == [2, 2, 2]
    with pytest.raises(trilith.ArgumentError, match="inference mode"):
        trilith.cholesky(a, out=a)


def test_meta_tensors_give_shapes():
    factor, info = trilith.cholesky_ex(torch.empty(3, 5, 5, device="meta"))
    assert (factor.shape, factor.stride(), info.shape) == ((3, 5, 5), (25, 1, 5), (3,))
