"""PyTorch's private names are all in one module, and Trilith outlives the loss of any of them."""

import ast
import importlib.util
import json
import pkgutil
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from support.matrices import damped_gram
from support.processes import output_of, start_python

import trilith
from trilith._torch import call_cache, internals
from trilith._torch.library import OPERATORS

MODULE = Path(internals.__file__)
CLASSES = (torch.Tensor, torch.UntypedStorage, torch.Generator, torch.nn.Module, torch.library.Library)
CUDA_CLASSES = (torch.cuda.CUDAGraph, torch.cuda.Event, torch.cuda.Stream)
MEMBERS = {name for owner in (*CLASSES, *CUDA_CLASSES, torch.ops.aten.mm.default) for name in dir(owner)}
ONLY_WITH_CUDA = {"torch._C._cuda_getDevice", "torch._C._cuda_getCurrentRawStream"}


def is_private(path):
    return any(part.startswith("_") and not part.endswith("__") for part in path.replace(":", ".").split("."))


def imported_by(node):
    """Pairs of the name that is bound and the full path."""
    if isinstance(node, ast.Import):
        return [(alias.asname or alias.name.partition(".")[0], alias.name) for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        return [(alias.asname or alias.name, f"{node.module}.{alias.name}") for alias in node.names]
    return []


def looked_up_by(node):
    """The owner and the name, if this looks up an attribute."""
    match node:
        case ast.Attribute(owner, name) | ast.Call(ast.Name("getattr" | "hasattr"), [owner, ast.Constant(name), *_]):
            return ast.unparse(owner), name
    return "", ""


def private_names_in(source):
    """Types are not known here, so a private member of one of PyTorch's classes counts on any object but `self`."""
    nodes = list(ast.walk(ast.parse(source)))
    imports = [(name, path) for node in nodes for name, path in imported_by(node) if path.partition(".")[0] == "torch"]
    texts = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    paths = [path for _, path in imports] + [text for text in texts if text.startswith("torch.")]
    for owner, name in map(looked_up_by, nodes):
        if owner.partition(".")[0] in dict(imports) or (name in MEMBERS and owner != "self"):
            paths.append(name)
    return sorted(filter(is_private, paths))


def load_module(resolve):
    """A second copy of the module, which looks its names up with `resolve`."""
    specification = importlib.util.find_spec(internals.__name__)
    module = importlib.util.module_from_spec(specification)
    with mock.patch.object(pkgutil, "resolve_name", resolve):
        specification.loader.exec_module(module)
    return module


def all_names():
    resolve = mock.Mock()
    load_module(resolve)
    return [call.args[0].replace(":", ".") for call in resolve.call_args_list]


@pytest.fixture(scope="module")
def bare():
    """The module as it is where PyTorch has none of the names."""
    return load_module(mock.Mock(side_effect=ImportError))


@pytest.fixture(scope="module")
def refusals():
    output = output_of(start_python(Path(__file__).with_name("without_each_name.py"), *all_names()))
    return dict(map(json.loads, output.splitlines()))


def test_no_other_module_names_anything_private():
    sources = {path: path.read_text() for path in MODULE.parents[1].rglob("*.py") if path != MODULE}
    assert len(sources) > 100
    assert {path: names for path, source in sources.items() if (names := private_names_in(source))} == {}


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch import _C",
        "from torch.utils._pytree import tree_map",
        "import torch; torch.ops.aten._linalg_check_errors",
        "from torch.autograd import forward_ad as forward; forward._current_level",
        "import torch; getattr(torch, '_scaled_mm')",
        "import_module('torch._library')",
        "tensor.untyped_storage()._cdata",
        "self.library._destroy()",
    ],
)
def test_each_way_to_a_private_name_is_found(source):
    assert private_names_in(source)


def test_this_pytorch_has_every_name():
    assert set(internals.MISSING) == (set() if torch.backends.cuda.is_built() else ONLY_WITH_CUDA)


def test_the_hot_paths_get_pytorch_s_own_functions():
    assert internals.count_modes is torch._C._len_torch_dispatch_stack
    assert internals.is_zero_tensor is torch.Tensor._is_zerotensor
    assert internals.empty_on_current_gpu is torch._C._dynamo.guards._empty_strided_cuda
    assert internals.set_grad_enabled is torch._C._set_grad_enabled


@pytest.mark.parametrize("name", all_names())
def test_without_a_name_a_call_is_right_or_says_what_it_lacks(refusals, name):
    assert not refusals[name].keys() & {"failure", "cholesky", "solve", "matmul"}, refusals[name]
    for message in refusals[name].values():
        assert f"needs {name}, which PyTorch {torch.__version__} lacks" in message


def test_a_check_that_the_compiler_could_drop_is_refused(refusals):
    assert list(refusals["torch.library.Library._register_effectful_op"]) == ["trace"]


def test_without_guards_no_call_is_remembered(device, bare, monkeypatch):
    monkeypatch.setattr(call_cache, "guard_for", bare.guard_for)
    monkeypatch.setattr(call_cache, "KNOWN", {})
    a = damped_gram(n=5).to(device)
    torch.testing.assert_close([trilith.cholesky(a), trilith.cholesky(a)], 2 * [torch.linalg.cholesky(a)])
    assert not call_cache.KNOWN


def test_in_doubt_a_call_is_watched_and_a_tensor_is_not_plain(bare):
    assert all([bare.are_transforms_active(), bare.count_modes(), bare.is_in_a_mode()])
    assert bare.FORWARD_MODE[bare.LEVEL] >= 0
    assert bare.is_zero_tensor(torch.ones(1))
    assert not bare.has_storage(torch.ones(1))


def test_the_public_way_to_the_precision_agrees_with_the_private_one(bare, tf32_allowed):
    assert bare.precision_of_products() == internals.precision_of_products() == "tf32"


def test_the_end_of_torchscript_slows_no_call(monkeypatch):
    monkeypatch.setattr(torch, "jit", SimpleNamespace())
    assert not load_module(mock.Mock(side_effect=ImportError)).is_tracing()


@pytest.mark.gpu
def test_the_public_ways_to_the_gpu_agree_with_the_private_ones(bare):
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        for module in (bare, internals):
            assert module.current_raw_stream(module.current_gpu()) == stream.cuda_stream
            room = module.empty_on_current_gpu((2, 3), (1, 2), torch.int32)
            assert (room.shape, room.stride(), room.dtype, room.device) == ((2, 3), (1, 2), torch.int32, stream.device)


def test_schemas_are_read_as_pytorch_reads_them():
    for name, operator in OPERATORS.items():
        theirs = getattr(torch.ops.trilith, name).default._schema.arguments
        assert operator.parameters == [each.name for each in theirs]
        assert operator.written == [each.name for each in theirs if each.is_write]
