"""cuSOLVER's eigensolver for batches, as a rival. PyTorch 2.11 mostly loops instead, which is far slower."""

import functools
from ctypes import CDLL, byref, c_int64, c_size_t, c_void_p
from typing import Any

import torch
from torch import Tensor

_TYPE_CODES = {torch.float32: 0, torch.float64: 1}
_LOWER = 0


def batched_eigh(a: Tensor, has_vectors: bool) -> tuple[Tensor, Tensor]:
    """For a contiguous batch of symmetric matrices. Like `eigh_ex`, it leaves info unread."""
    library, handle, options = _session(a.device)
    vectors, values, info = a.clone(), a.new_empty(a.shape[:2]), a.new_empty(len(a), dtype=torch.int32)
    batch, n, code = c_int64(len(a)), c_int64(a.shape[-1]), _TYPE_CODES[a.dtype]
    problem = handle, options, int(has_vectors), _LOWER, n, code, _at(vectors), n, code, _at(values), code
    sizes = c_size_t(), c_size_t()
    _call(library, "cusolverDnSetStream", handle, c_void_p(torch.cuda.current_stream(a.device).cuda_stream))
    _call(library, "cusolverDnXsyevBatched_bufferSize", *problem, *map(byref, sizes), batch)
    on_gpu, on_host = a.new_empty(sizes[0].value, dtype=torch.uint8), torch.empty(sizes[1].value, dtype=torch.uint8)
    _call(library, "cusolverDnXsyevBatched", *problem, _at(on_gpu), sizes[0], _at(on_host), sizes[1], _at(info), batch)
    return values, vectors.mT


@functools.cache
def _session(device: torch.device) -> tuple[CDLL, c_void_p, c_void_p]:
    torch.linalg.eigvalsh(torch.eye(2, device=device))  # so that PyTorch's own copy is the one that is found
    cuda = int((torch.version.cuda or "0").partition(".")[0])
    try:
        library = CDLL(f"libcusolver.so.{cuda - 1}")
    except OSError as error:
        raise RuntimeError(f"cuSOLVER cannot be loaded: {error}") from error
    handle, options = c_void_p(), c_void_p()
    _call(library, "cusolverDnCreate", byref(handle))
    _call(library, "cusolverDnCreateParams", byref(options))
    return library, handle, options


def _call(library: CDLL, name: str, *arguments: Any) -> None:
    if not hasattr(library, name):
        raise RuntimeError(f"this cuSOLVER is too old to have {name}")
    if status := getattr(library, name)(*arguments):
        raise RuntimeError(f"{name} failed with status {status}")


def _at(tensor: Tensor) -> c_void_p:
    return c_void_p(tensor.data_ptr())
