"""For tests that change how plans are chosen."""

from trilith._ops.gemm import plan, strided_plan
from trilith._torch import call_cache, operation


def forget_plans():
    plan.choose_plan.cache_clear()
    plan._strided_plans.cache_clear()
    operation.program_for.cache_clear()
    call_cache.KNOWN.clear()


def prefer(monkeypatch, kernel):
    """Sends one of the tiled CUDA kernels every product that it can take."""
    usual = strided_plan.microseconds
    monkeypatch.setattr(strided_plan, "microseconds", lambda x, *rest: usual(x, *rest) - 1e9 * (x.kernel is kernel))
    forget_plans()
