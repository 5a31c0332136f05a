"""Kernels of ours in PyTorch's dispatcher, each in front of the one that it replaces.

They sit below autograd, vmap and the compiler, and so see the calls that those make too, on any thread.
"""

import sys
import threading
import warnings
from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trilith._dropin.routes import Route
from trilith._errors import ArgumentError, TrilithError, UncheckedDeviceError
from trilith._torch.internals import PLAIN_TYPES, never_traced, running_backward_pass, set_grad_enabled

DISPATCH_KEY = "CUDA" if torch.version.cuda else None  # AMD's GPUs go by that key too

# Given a tensor subclass or a mode, PyTorch calls not the Python kernel that was asked for, but the latest that `impl`
# was given for that operator and key. So two that pass calls on would recurse. This name stands for the library's own
# key in the dispatcher, but in that table it gives our kernels a place of their own.
_KEY_OF_THE_LIBRARY = "Undefined"

# Leaving the dispatcher and coming back costs as much as passing on dozens of calls, which a `with` in a loop must not
# pay in every round. So after its first few visits an override leaves only once it has passed on many more than that.
_BRIEF_VISITS = 8
_IDLE_CALLS_TO_LEAVE = 256

_departed: deque[Any] = deque(maxlen=64)
"""The kernels that left last. A call may still be inside one, and the dispatcher does not keep it alive for that."""


class _Thread(threading.local):
    is_in_a_route = False


_thread = _Thread()


def _is_alone() -> bool:
    """Whether no other thread can be calling the dispatcher, which takes no lock for that.

    Autograd's threads work only during a backward pass, or just after one that has raised an error.
    """
    return (
        threading.active_count() == 1
        and len(sys._current_frames()) == 1  # this also sees threads that Python did not start
        and running_backward_pass() < 0
        and sys.exception() is None
    )


class Override:
    """A route's kernels. While nobody uses it they pass every call on, until they can leave the dispatcher."""

    def __init__(self, route: Route) -> None:
        self.route = route
        self.outcomes: defaultdict[str | None, int] = defaultdict(int)
        """The calls that were declined for each reason, and under None those that were rerouted."""
        self._users = self._visits = self._idle_calls = 0
        self._has_failed = False
        self._library: torch.library.Library | None = None
        self._registered: list[Any] = []

    def acquire(self) -> None:
        """Reroute until this has been released."""
        if self._library is None and DISPATCH_KEY:
            self._register(DISPATCH_KEY)
        self._users += 1

    def release(self) -> None:
        """Undo one `acquire`."""
        self._users -= 1
        self._idle_calls = 0
        if self._visits <= _BRIEF_VISITS and _is_alone():
            self.leave_if_idle()

    def leave_if_idle(self) -> None:
        """Leave PyTorch as it was. No other thread may be calling it."""
        if self._users or self._library is None:
            return
        if repr(self._foremost_kernels()) == repr(self._registered):  # or somebody's later kernel passes calls to ours
            _departed.append(self._registered)
            self._library = None  # a library's kernels are registered as long as it lasts

    def _foremost_kernels(self) -> list[Any]:
        return [torch.library.get_kernel(f"aten::{name}", DISPATCH_KEY or "") for name in self.route.overloads]

    def _register(self, key: str) -> None:
        self._visits += 1
        self._library = torch.library.Library("aten", "IMPL", key)
        # Nothing lies behind a backend's key, and asking for each call's own keys takes time.
        keys = torch.DispatchKeySet(getattr(torch.DispatchKey, key))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="(?s).*Overriding a previously registered kernel")
            for overload, stock in zip(self.route.overloads, self._foremost_kernels(), strict=True):
                kernel = self._in_front_of(partial(stock.call_boxed, keys))
                self._library.impl(overload, kernel, _KEY_OF_THE_LIBRARY, allow_override=True)
        self._registered = self._foremost_kernels()

    def _in_front_of(self, stock: Callable[..., Any]) -> Callable[..., Any]:
        rule, outcomes = self.route.rule, self.outcomes

        def kernel(*arguments: Any, **options: Any) -> Any:
            if not self._users:
                self._idle_calls += 1
                if self._idle_calls % _IDLE_CALLS_TO_LEAVE == 0 and _is_alone():
                    self.leave_if_idle()
            elif not _thread.is_in_a_route:
                objection = rule(*arguments)
                if objection is None:
                    objection, result = self._reroute(arguments, options)
                outcomes[objection] += 1
                if objection is None:
                    return result
            return stock(*arguments, **options)

        # Or torch.compile would take it for the program's own code, when it is called between two graphs.
        return never_traced(kernel)

    def _reroute(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> tuple[str | None, Any]:
        """None and the result; or why the call is PyTorch's after all."""
        if self._has_failed:
            return "kernel", None
        for argument in (*arguments, *options.values()):
            if type(argument) not in PLAIN_TYPES and isinstance(argument, Tensor):
                return "subclass", None
        grad_was_enabled = torch.is_grad_enabled()
        try:
            _thread.is_in_a_route = True
            set_grad_enabled(False)  # autograd has seen the call already; `no_grad` costs microseconds
            result = self.route.run(*arguments, **options)
        except ArgumentError:
            result = None
        except torch.OutOfMemoryError:  # PyTorch may need less workspace
            return "memory", None
        except UncheckedDeviceError as error:  # another GPU may have passed, and this one may yet
            warnings.warn(f"Trilith leaves {self.route.name} to PyTorch for now: {error}", RuntimeWarning, 3)
            return "self-check", None
        except (TrilithError, ImportError) as error:
            self._has_failed = True
            warnings.warn(f"Trilith leaves {self.route.name} to PyTorch from now on: {error}", RuntimeWarning, 3)
            return "kernel", None
        finally:
            set_grad_enabled(grad_was_enabled)
            _thread.is_in_a_route = False
        return "arguments" if result is None else None, result
