"""Test processes share one GPU's memory."""

import fcntl
import gc

import pytest
import torch

GIB = 2**30


def give_back_memory():
    gc.collect()
    torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def gives_back_much_memory():
    """Or PyTorch would keep it from the other processes."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > GIB:
        give_back_memory()


@pytest.fixture
def require_memory(request):
    """Tests that need much take turns, and are skipped on a GPU that is too small."""

    def require(gibibytes):
        fcntl.flock(turn, fcntl.LOCK_EX)
        give_back_memory()
        if torch.cuda.mem_get_info()[0] < gibibytes * GIB:
            pytest.skip(f"needs {gibibytes} GiB")

    with (request.config.cache.mkdir("locks") / "memory").open("w") as turn:
        yield require
        give_back_memory()
