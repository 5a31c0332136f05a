"""Every private name of PyTorch's that Trilith uses. Any release may drop one, and that must not break the import.

Where the name is there, callers get PyTorch's own object, since a wrapper would show in a small call's time. Otherwise
they get what follows `or`, a public equivalent or the cautious answer, or else a `Missing`.
"""

import contextlib
import pkgutil
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_compiling

from trilith._errors import TrilithError

MISSING: list[str] = []
PLAIN_TYPES = (Tensor, torch.nn.Parameter)


@dataclass(frozen=True)
class Missing:
    """Stands for a name that PyTorch lacks. It is false, and calling it raises."""

    name: str

    def __bool__(self) -> bool:
        return False

    def __call__(self, *_arguments: Any, **_options: Any) -> NoReturn:
        """Raise, whatever the arguments."""
        raise TrilithError(
            f"this call needs {self.name}, which PyTorch {torch.__version__} lacks; "
            "use a newer Trilith or an older PyTorch"
        )


def _private(*paths: str, use: Callable[..., Any] = lambda found: found) -> Any:
    """What `use` makes of the objects at these paths, which have the form `module:attribute`."""
    found = []
    for path in paths:
        try:
            found.append(pkgutil.resolve_name(path))
        except (AttributeError, ImportError):
            MISSING.append(path.replace(":", "."))
            return Missing(MISSING[-1])
    return use(*found)


# Whether anything watches a call, or a tensor is more than memory. In doubt, the call goes through the dispatcher.

are_transforms_active: Callable[[], bool] = _private("torch._C:_are_functorch_transforms_active") or (lambda: True)
count_modes: Callable[[], int] = _private("torch._C:_len_torch_dispatch_stack") or (lambda: 1)
is_in_a_mode: Callable[[], bool] = _private("torch.utils._python_dispatch:is_in_torch_dispatch_mode") or (lambda: True)
is_zero_tensor: Callable[[Tensor], bool] = _private("torch:Tensor._is_zerotensor") or (lambda _: True)
has_storage: Callable[[Tensor], bool] = _private("torch._C:_has_storage") or (lambda _: False)

# TorchScript is on its way out. Once the public name has gone too, there is no tracer.
is_tracing: Callable[[], bool] = _private("torch._C:_is_tracing") or getattr(
    getattr(torch, "jit", None), "is_tracing", lambda: False
)

LEVEL = "_current_level"
FORWARD_MODE: dict[str, int] = _private(
    f"torch.autograd.forward_ad:{LEVEL}", use=lambda _: vars(torch.autograd.forward_ad)
) or {LEVEL: 0}
"""`FORWARD_MODE[LEVEL]` is negative outside forward mode. A function to read it would take twice as long."""

running_backward_pass: Callable[[], int] = _private("torch._C:_current_graph_task_id") or (lambda: 0)
"""The number of the one that this thread is working for, or -1."""

# The short ways to memory, streams and modes.

# What `torch.compile`'s own code allocates with. It skips the dispatcher, and so takes half the time.
empty_on_current_gpu: Callable[..., Tensor] = _private("torch._C._dynamo.guards:_empty_strided_cuda") or (
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda")
)
current_gpu: Callable[[], int] = _private("torch._C:_cuda_getDevice") or torch.cuda.current_device
current_raw_stream: Callable[[int], int] = _private("torch._C:_cuda_getCurrentRawStream") or (
    lambda device: torch.cuda.current_stream(device).cuda_stream
)
set_grad_enabled: Callable[[bool], object] = _private("torch._C:_set_grad_enabled") or torch.set_grad_enabled
# Not `allow_tf32`, which can raise when it is read.
precision_of_products: Callable[[], str] = _private(
    "torch._C:_get_fp32_precision_getter", use=lambda read: partial(read, "cuda", "matmul")
) or (lambda: torch.backends.cuda.matmul.fp32_precision)

guard_for: Callable[..., Callable[..., bool]] | Missing = _private(
    "torch._C._dynamo.guards:TensorGuards",
    "torch._C._dynamo.guards:TensorGuards.check",
    use=lambda guards, _: lambda *tensors: guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check,
)
"""From tensors to `torch.compile`'s own test of whether others are like them."""

# Operators, derivatives and the compiler.

below_autograd: Callable[[], AbstractContextManager[Any]] = _private("torch._C:_AutoDispatchBelowAutograd")

without_proxy_mode: Callable[[], AbstractContextManager[Any]] = _private(
    "torch.utils._python_dispatch:_disable_infra_mode",
    "torch._C:_TorchDispatchModeKey.PROXY",
    use=lambda disable, proxy: partial(contextlib.contextmanager(disable), proxy),
)

keep_in_order: Callable[[torch.library.Library, str], None] | Missing = _private(
    "torch.library:Library._register_effectful_op",
    "torch._library.effects:EffectType.ORDERED",
    use=lambda register, ordered: lambda library, name: register(library, name, ordered),
)
"""Tells the compiler that an operator has an effect besides its results."""


def _count_transforms(stack: Any, kind_of: Any, forward: Any, functionalize: Any) -> tuple[int, int]:
    kinds = list(map(kind_of, stack() or ()))
    return len(kinds) - kinds.count(functionalize), kinds.count(forward)


count_transforms: Callable[[], tuple[int, int]] = _private(
    "torch._C._functorch:get_interpreter_stack",
    "torch._C._functorch:CInterpreter.key",
    "torch._C._functorch:TransformType.Jvp",
    "torch._C._functorch:TransformType.Functionalize",
    use=lambda *found: partial(_count_transforms, *found),
)
"""How many transforms other than `functionalize` are active, and how many of those are `jvp`."""


def _never_traced(set_strategy: Any, strategy: Any, skip: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    set_strategy(function.__code__, strategy(skip, skip))
    return function


never_traced: Callable[[Callable[..., Any]], Callable[..., Any]] = (
    _private(
        "torch._C._dynamo.eval_frame:set_code_exec_strategy",
        "torch._C._dynamo.eval_frame:_FrameExecStrategy",
        "torch._C._dynamo.eval_frame:_FrameAction.SKIP",
        use=lambda *found: partial(_never_traced, *found),
    )
    or torch.compiler.disable  # which wraps the function, and imports the compiler
)

# What has no public twin.

is_view: Callable[[Tensor], bool] = _private("torch:Tensor._is_view")
base_of: Callable[[Tensor], Tensor] = _private("torch:Tensor._base", use=lambda _: attrgetter("_base"))
version_of: Callable[[Tensor], int] | Missing = _private("torch:Tensor._version", use=lambda _: attrgetter("_version"))
check_linalg_errors: Callable[..., None] | Missing = _private("torch:ops.aten._linalg_check_errors")
scaled_mm: Callable[..., Tensor] = _private("torch:_scaled_mm")

tree_flatten: Callable[..., tuple[list[Any], Any]] = _private("torch.utils._pytree:tree_flatten")
tree_is_leaf: Callable[[Any], bool] = _private("torch.utils._pytree:tree_is_leaf")
tree_leaves: Callable[[Any], list[Any]] = _private("torch.utils._pytree:tree_leaves")
tree_map: Callable[..., Any] = _private("torch.utils._pytree:tree_map")
tree_map_only: Callable[..., Any] = _private("torch.utils._pytree:tree_map_only")
tree_unflatten: Callable[[list[Any], Any], Any] = _private("torch.utils._pytree:tree_unflatten")


Allocator = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]
"""From a shape, strides and a type to room that is not filled in."""


def allocator_for(device: int) -> Allocator:
    """The quickest allocator for a device, which is a GPU's index or -1, as `Tensor.get_device` gives it."""
    if device >= 0 and device == current_gpu():
        return empty_on_current_gpu
    place = device if device >= 0 else "cpu"
    return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=place)


def is_watched() -> bool:
    """Whether a compiler, a transform, a mode or a tracer wants to see the calls that are made now."""
    return (
        is_compiling()
        or are_transforms_active()
        or count_modes() > 0
        or is_in_a_mode()  # also one that comes before the dispatcher, and is not on its stack
        or is_tracing()
        or FORWARD_MODE[LEVEL] >= 0
    )


def is_plain_call(*arguments: Any) -> bool:
    """Whether the tensors are just memory and nothing watches the call, so that the dispatcher can be skipped."""
    if is_watched():
        return False
    for argument in arguments:
        if type(argument) in PLAIN_TYPES:
            if (
                (argument.requires_grad and torch.is_grad_enabled())
                or argument.is_neg()
                or argument.is_meta
                or is_zero_tensor(argument)
                or not has_storage(argument)
            ):
                return False
        elif argument is not None and isinstance(argument, Tensor):
            return False
    return True


def memory_of(value: Any) -> Tensor | None:
    """What stands for a tensor in a test for overlap, even if its call must go through the dispatcher.

    That is itself, or the one tensor that it wraps, as a DTensor does its share. None if there are no addresses.
    """
    if is_compiling() or are_transforms_active() or is_tracing() or not isinstance(value, Tensor):
        return None
    if type(value).__torch_dispatch__ is Tensor.__torch_dispatch__:
        return value if has_storage(value) and not (value.is_meta or is_zero_tensor(value)) else None
    names = value.__tensor_flatten__()[0] if hasattr(value, "__tensor_flatten__") else ()
    wrapped = [x for name in names if isinstance(x := getattr(value, name), Tensor)]
    return memory_of(wrapped[0]) if len(wrapped) == 1 else None


def with_versions(tensors: Iterable[Tensor]) -> list[tuple[Tensor, int]]:
    """Each with its version counter's value. Inference tensors have none, and are left out."""
    return [(tensor, version_of(tensor)) for tensor in tensors if not tensor.is_inference()]
