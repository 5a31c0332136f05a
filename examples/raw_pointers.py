"""Work on a C program's memory and stream: column-major matrices behind raw pointers, as cuBLAS would get them.

The CUDA driver stands in for that program here.
"""

from typing import Any

import numpy as np
import torch

import trilith
from trilith import blas

N, LEADING = 100, 128


def main() -> None:
    """Solve L^T X = B in place, as cublasStrsm does with the lower triangle and CUBLAS_OP_T."""
    if not torch.cuda.is_available():
        print("There is no CUDA GPU, and so no device memory to point at.")
        return
    from cuda.bindings import driver

    torch.zeros(1, device="cuda")  # makes PyTorch's context current, which the C program must share
    stream = checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
    on_host = np.asfortranarray(np.random.default_rng(0).random((LEADING, 2 * N), np.float32))  # columns [L | B]
    on_host[:N, :N] += N * np.eye(N)
    memory = checked(driver.cuMemAlloc(on_host.nbytes))
    checked(driver.cuMemcpyHtoDAsync(memory, on_host.ctypes.data, on_host.nbytes, stream))

    lower, b = (
        trilith.from_pointer(int(memory) + on_host.strides[1] * column, (N, N), torch.float32, strides=(1, LEADING))
        for column in (0, N)
    )
    with torch.cuda.stream(torch.cuda.ExternalStream(int(stream))):
        blas.trsm(lower.mT, b, upper=True, out=b)

    after = np.empty_like(on_host)
    checked(driver.cuMemcpyDtoHAsync(after.ctypes.data, memory, after.nbytes, stream))
    checked(driver.cuStreamSynchronize(stream))
    residual = np.tril(on_host[:N, :N]).T @ after[:N, N:] - on_host[:N, N:]
    print(f"largest residual: {abs(residual).max():.1e}")
    checked(driver.cuMemFree(memory))
    checked(driver.cuStreamDestroy(stream))


def checked(result: tuple[Any, ...]) -> Any:
    """A driver call's value, if it succeeded."""
    if int(result[0]):
        raise RuntimeError(result[0].name)
    return result[-1]


if __name__ == "__main__":
    main()
