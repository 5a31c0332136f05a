"""Gradients, vmap and torch.compile."""

import pytest
import torch
from support.transformer import FORMS, a_call_of_each, have_equal_bits, tensors_in
from torch.fx.experimental.proxy_tensor import make_fx

import trilith
from trilith import nn


def run_all(calls):
    return [each.function(*each.arguments, **each.keywords) for each in calls]


def assert_compiled_as_eager(compiled, calls, device):
    ours, eager = ([each.to(device) for each in calls] for _ in range(2))
    after, expected = tensors_in((compiled(ours), ours)), tensors_in((run_all(eager), eager))
    assert [have_equal_bits(*pair) for pair in zip(after, expected, strict=True)] == [True] * len(after)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def test_every_function_compiles_whole_and_for_any_number_of_rows():
    compiled = torch.compile(run_all, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_compiled_as_eager(compiled, a_call_of_each(rows=5).values(), "cpu")
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_compiled_as_eager(compiled, a_call_of_each(rows=7).values(), "cpu")


def test_a_trace_holds_the_operator_alone_as_inductor_needs():
    qkv, table, keys, values = a_call_of_each()["rope_cache"].arguments
    arguments = qkv, table, keys[:3, None], values[:3, None], None, 2, True
    graph = make_fx(lambda *given: torch.ops.trilith.rope_cache(*given))(*arguments).graph
    assert [str(node.target) for node in graph.nodes if node.op == "call_function"] == ["trilith.rope_cache.default"]


@pytest.mark.gpu
def test_every_function_runs_under_inductor():
    assert_compiled_as_eager(torch.compile(run_all, fullgraph=True), a_call_of_each().values(), "cuda")


def test_a_compiled_layer_writes_into_slices_of_one_cache_and_reads_them(quick_device):
    def layer(qkv, table, caches, position, out):
        q = nn.rope_cache(qkv, table, caches[0], caches[1], heads=2, position=position)
        nn.attention(q, caches[0], caches[1], valid=position + 3, out=out)

    compiled = torch.compile(layer, fullgraph=True)
    for position in (1, 2, 4, torch.tensor(3, device=quick_device)):
        qkv, table, caches, out = (
            torch.randn(x, device=quick_device) for x in ((3, 64), (3, 16), (2, 9, 1, 16), (3, 2, 16))
        )
        eager = caches.clone(), position, out.clone()
        compiled(qkv, table, caches, position, out)
        layer(qkv, table, *eager)
        assert torch.equal(caches, eager[0])
        assert torch.equal(out, eager[2])


def test_compiled_for_any_size_it_finds_a_layer_s_caches_among_all(quick_device):
    def layer(qkv, table, caches, position):
        return nn.rope_cache(qkv, table, caches[1, 0], caches[1, 1], heads=2, position=position)

    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for capacity, position in (9, 2), (11, 9), (13, -1):
        qkv, table, caches = (torch.randn(x, device=quick_device) for x in ((3, 64), (3, 16), (3, 2, capacity, 1, 16)))
        eager, on_device = caches.clone(), torch.tensor(position, device=quick_device)
        assert torch.equal(compiled(qkv, table, caches, on_device), layer(qkv, table, eager, on_device))
        assert torch.equal(caches, eager)


def test_a_compiled_call_refuses_a_derivative_too():
    with pytest.raises(RuntimeError, match="a derivative is wanted"):
        torch.compile(nn.gelu, fullgraph=True, backend="aot_eager")(torch.ones(2, requires_grad=True))


@pytest.mark.parametrize("form", [form for form in FORMS if "rope" not in form])
def test_vmap_gives_each_member_its_own_call(form):
    given = a_call_of_each()[form]
    first, *others = given.arguments
    members = torch.stack([first, 2 * first], 1)

    def run(x):
        return given.function(x, *others, **given.keywords)

    expected = [tensors_in(run(member.clone())) for member in members.unbind(1)]
    for result, *parts in zip(tensors_in(torch.vmap(run, 1)(members)), *expected, strict=True):
        assert have_equal_bits(result, torch.stack(parts))
    for result, part in zip(tensors_in(torch.vmap(run, 1)(members[:, :0])), expected[0], strict=True):
        assert (result.shape, result.dtype) == ((0, *part.shape), part.dtype)


def test_vmap_cannot_write_caches():
    qkv, *others = a_call_of_each()["rope_cache"].arguments
    with pytest.raises(trilith.ArgumentError, match="give its arguments a leading axis"):
        torch.vmap(lambda x: nn.rope_cache(x, *others, heads=2))(qkv[None])
