"""A function with its arguments, and comparisons of what calls leave behind."""

import contextlib
import inspect
from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch
from rules import references
from support.signs import with_settled_signs
from support.transformer import PLAIN, have_equal_bits, tensors_in
from torch.utils._pytree import tree_map_only

from trilith._jit import launcher

_WITH_SEVERAL_OUTPUTS = "_ex", "lu", "lu_factor", "slogdet", "qr", "geqrf", "eigh", "svd", "polar"


class Call(NamedTuple):
    function: Callable
    arguments: dict
    updates: tuple[str, ...]
    """The names of the arguments that it writes."""

    def __call__(self):
        return self.function(**self.arguments)

    def given(self, **changes):
        return self._replace(arguments=self.arguments | changes)

    def map(self, convert, names=None):
        """With other tensors for these arguments, or for all."""
        chosen = self.arguments if names is None else {name: self.arguments[name] for name in names}
        return self.given(**tree_map_only(torch.Tensor, convert, chosen))

    def clone(self):
        return self.map(torch.clone)

    def takes(self, parameter):
        return parameter in inspect.signature(self.function).parameters

    def with_out(self):
        """Into memory that holds NaN, if the function takes `out`."""
        if not self.takes("out"):
            return self
        with mock.patch.object(launcher, "current", PLAIN):
            results = self.map(lambda x: x.to("cpu", copy=True)).results()
        rooms = [torch.full_like(x, torch.nan if x.is_floating_point() else -1) for x in results]
        rooms = [room.to(self.tensors()[0].device) for room in rooms]
        takes_each = self.function.__name__.endswith(_WITH_SEVERAL_OUTPUTS) and len(rooms) > 1
        out = tuple(rooms) if takes_each else rooms[0]
        return self.given(out=out)._replace(updates=(*self.updates, "out"))

    @property
    def arrays(self):
        """The names of the arguments that are tensors, or lists of them."""
        return [name for name, value in self.arguments.items() if tensors_in(value)]

    @property
    def inputs(self):
        return [name for name in self.arrays if name not in self.updates]

    def tensors(self, names=None):
        return tensors_in([self.arguments[name] for name in (self.arrays if names is None else names)])

    def rehearse(self):
        """Run it on copies, since a repeat skips checks. Where kernels are only recorded, info is anything."""
        with contextlib.suppress(torch.linalg.LinAlgError):
            self.clone()()

    def results(self):
        return tensors_in(self())

    def outcome(self):
        """The results, followed by the arguments that it wrote. Vectors whose signs are free get the same ones."""
        name = getattr(self.function, "__name__", None) or self.function.args[0]
        return [x for part in (self.results(), self.tensors(self.updates)) for x in with_settled_signs(name, part)]

    def reference(self):
        """The same call of the plain formula, on copies in float64 on the CPU."""
        exact = self.map(lambda x: x.to("cpu", torch.float64 if x.is_floating_point() else x.dtype, copy=True))
        return exact._replace(function=partial(_by_reference, self.function.__name__))

    def load(self, other):
        """Take another call's values, into the same memory."""
        for tensor, values in zip(self.tensors(), other.tensors(), strict=True):
            tensor.copy_(values)


def _by_reference(name, out=None, **arguments):
    results = getattr(references, name)(**arguments)
    for room, result in zip(tensors_in(out), tensors_in(results), strict=False):
        room.copy_(result)
    return results


def assert_same_bits(tensors, expected):
    assert [have_equal_bits(*pair) for pair in zip(tensors, expected, strict=True)] == [True] * len(expected)


def assert_near(tensors, expected):
    """Within a few roundings of the largest entry. The families' own tests hold them to their contracts."""
    for tensor, wanted in zip(tensors, expected, strict=True):
        roundings = {8: 100, 4: 100, 2: 4, 1: 1}[tensor.itemsize]
        unit = torch.finfo(tensor.dtype).eps if tensor.is_floating_point() else 0
        tensor, wanted = tensor.cpu().double(), wanted.cpu().double()
        largest = max(wanted.abs().max().item(), 1) if wanted.numel() else 1
        assert tensor.shape == wanted.shape
        assert ((tensor - wanted).abs() <= roundings * unit * largest).all()
