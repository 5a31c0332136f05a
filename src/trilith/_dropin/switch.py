"""`accelerate`, and the handles that decide which overrides are on."""

import threading
from collections import Counter
from typing import NamedTuple, Self

from trilith._dropin.overrides import Override
from trilith._dropin.routes import LINALG_ROUTES, PRODUCT_ROUTES
from trilith._tensor.checks import check_flag

OVERRIDES = tuple(map(Override, (*LINALG_ROUTES, *PRODUCT_ROUTES)))

_switching = threading.Lock()


class CallCounts(NamedTuple):
    """What became of one operator's calls."""

    rerouted: int
    declined: dict[str, int]
    """The calls that went on to PyTorch's kernel, by reason."""


class Acceleration:
    """What `accelerate` returns. An operator is rerouted, in every thread, while any handle that covers it is on."""

    def __init__(self, *, matmul: bool) -> None:
        overrides = OVERRIDES if matmul else OVERRIDES[: len(LINALG_ROUTES)]
        self._counts: dict[Override, dict[str | None, int]] = {override: {} for override in overrides}
        self._last_seen: dict[Override, dict[str | None, int]] = {}
        """While it is on: each override's outcomes when this handle last counted them."""

    def report(self) -> dict[str, CallCounts]:
        """For each operator that it covers, and that any thread has called while it was on: the calls' outcomes."""
        report = {}
        with _switching:
            self._count_new_calls()
            for override, counts in self._counts.items():
                if counts:
                    declined = {reason: count for reason, count in Counter(counts).most_common() if reason}
                    report[override.route.name] = CallCounts(counts.get(None, 0), declined)
        return report

    def disable(self) -> None:
        """Turn this handle off. Doing so again does nothing."""
        with _switching:
            self._count_new_calls()
            while self._last_seen:
                self._last_seen.popitem()[0].release()

    def __enter__(self) -> Self:
        with _switching:
            for override in self._counts:
                if override not in self._last_seen:
                    outcomes = dict(override.outcomes)
                    override.acquire()
                    self._last_seen[override] = outcomes
        return self

    def __exit__(self, *_exception: object) -> None:
        self.disable()

    def _count_new_calls(self) -> None:
        for override, seen in self._last_seen.items():
            counts = self._counts[override]
            for outcome, total in dict(override.outcomes).items():  # a copy, since other threads may add to it
                if new := total - seen.get(outcome, 0):
                    counts[outcome], seen[outcome] = counts.get(outcome, 0) + new, total


def accelerate(*, matmul: bool = False) -> Acceleration:
    """Reroute PyTorch's factorisations, solves, eigh and SVD on CUDA tensors to Trilith, from now on.

    That includes the calls of other libraries and of backward passes. What Trilith does not support, or does not speed
    up, still goes to PyTorch's own kernel.

    Args:
        matmul: Also reroute large float32 `mm`, `bmm`, `addmm` and `baddbmm`, unless TF32 is allowed.

    Returns:
        A handle, which need not be kept. Its `disable()` ends the rerouting, and so does the end of a `with` block.
    """
    check_flag("matmul", matmul)
    return Acceleration(matmul=matmul).__enter__()


def restore_pytorch() -> None:
    """Have idle overrides leave now, so that PyTorch can be timed as it comes. No other thread may be calling it."""
    with _switching:
        for override in OVERRIDES:
            override.leave_if_idle()
