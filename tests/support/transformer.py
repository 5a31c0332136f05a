"""For tests of the transformer operators: operands, a call of each function, and comparisons."""

from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from trilith._runtime import launcher

E4M3 = torch.float8_e4m3fn
TYPES = [torch.float16, torch.bfloat16, torch.float32]
PLAIN = launcher.Launcher()


class Call(NamedTuple):
    function: Any
    arguments: tuple
    keywords: dict

    def __call__(self, **more):
        return self.function(*self.arguments, **self.keywords | more)

    def map(self, convert):
        return Call(self.function, *tree_map_only(torch.Tensor, convert, (self.arguments, self.keywords)))

    def to(self, device):
        """Copies that lie in their memory as the tensors do."""
        return self.map(lambda x: laid_out_on(x, device))

    def tensors(self):
        return tensors_in((self.arguments, self.keywords))


def call(function, *arguments, **keywords):
    return Call(function, arguments, keywords)


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def memory_of(x):
    return x.as_strided((x.untyped_storage().nbytes() // x.itemsize,), (1,), 0)


def laid_out_on(x, device):
    return memory_of(x).to(device, copy=True).as_strided(x.shape, x.stride(), x.storage_offset())


def normal(*shape, dtype=torch.float16):
    return torch.randn(shape).to(dtype)


def rope_table(tokens, size, dtype=torch.float16, first=0):
    angles = (first + torch.arange(tokens).double())[:, None] * 10000 ** (-torch.arange(0, size, 2).double() / size)
    return torch.stack([angles.cos(), angles.sin()], -1).flatten(1).to(dtype)


def assert_rounded_from(result, exact):
    """Within a step of the result's type, beside what float32 arithmetic on numbers of about 1 loses."""
    assert result.shape == exact.shape
    about = torch.finfo(result.dtype)
    atol = 4e-6 + about.smallest_normal * about.eps
    rtol = max(about.eps, 4e-6)
    torch.testing.assert_close(result.cpu().double(), exact.cpu().double(), rtol=rtol, atol=atol, equal_nan=True)


def assert_as_defined(given, device):
    """A call on the device gives the definition's results, and leaves all its arguments' memory as that does."""
    ours, defined = given.to(device), given.to("cpu")
    results = tensors_in(ours())
    with mock.patch.object(launcher, "current", PLAIN):
        expected = tensors_in(defined())
    for result, wanted in zip(results, expected, strict=True):
        assert (result.dtype, result.device.type) == (wanted.dtype, device.type)
        assert_rounded_from(result, wanted)
    for after, wanted in zip(ours.tensors(), defined.tensors(), strict=True):
        if after.is_floating_point():
            assert_rounded_from(memory_of(after), memory_of(wanted))
