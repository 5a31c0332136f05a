"""Streams that nothing else uses, for capturing CUDA graphs. Only a process that uses a GPU imports this.

PyTorch's own come from a pool of 32 that all its callers share. Another thread's work on one would be captured too, and
graphs that were captured on the same one would share cuBLAS's workspace, which PyTorch keeps by stream.
"""

import weakref
from collections import defaultdict

from cuda.bindings import driver
from torch.cuda import ExternalStream, Stream

from trilith._jit.driver import new_stream

_SUCCESS = driver.CUresult.CUDA_SUCCESS

_idle: defaultdict[int, list[Stream]] = defaultdict(list)  # never destroyed, since PyTorch's allocators remember them


def lend(count: int, device: int, borrower: object) -> list[Stream]:
    """Streams that are the borrower's alone, for as long as it lives. One thread at a time may ask."""
    idle = _idle[device]
    lent = [idle.pop() if idle else ExternalStream(new_stream(device), device) for _ in range(count)]
    weakref.finalize(borrower, idle.extend, lent[::-1])
    return lent


def is_capturing(stream: Stream) -> bool:
    """Whether a capture is under way. Unlike PyTorch's answer, this is false once the capture has failed."""
    _, status = driver.cuStreamIsCapturing(stream.cuda_stream)
    return bool(status == driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE)


def start_capture_afresh(stream: Stream) -> None:
    """Discard the capture that began on a stream, in whatever state it is, and begin an empty one."""
    status, graph = driver.cuStreamEndCapture(stream.cuda_stream)
    if status == _SUCCESS:
        driver.cuGraphDestroy(graph)
    driver.cuStreamBeginCapture(stream.cuda_stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
