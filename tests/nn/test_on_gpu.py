"""What the interpreter cannot show: the policy's sizes, 64-bit offsets, graphs, streams and stray accesses."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support.processes import assert_sanitizer_finds_nothing
from support.products import type_name
from support.transformer import (
    E4M3,
    FORMS,
    a_call_of_each,
    assert_as_defined,
    assert_near,
    call,
    gates,
    have_equal_bits,
    normal,
    rope_table,
    tensors_in,
)

from trilith import nn
from trilith.nn._norms import add_parts_rms_norm_

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda")


@pytest.mark.parametrize(
    ("rows", "width", "dtype", "out_dtype"),
    [(512, 1152, torch.half, None), (560, 2048, torch.bfloat16, E4M3)],
    ids=type_name,
)
@pytest.mark.parametrize("form", FORMS)
def test_the_policy_s_sizes(require_type, form, rows, width, dtype, out_dtype):
    require_type(E4M3)
    assert_as_defined(a_call_of_each(rows, width, dtype, out_dtype)[form], GPU)


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16], ids=type_name)
@pytest.mark.parametrize(("tokens", "keys", "valid"), [(560, 560, 541), (10, 586, 551), (50, 1018, 1018), (1, 5000, 3)])
def test_attention_to_a_cache(tokens, keys, valid, dtype):
    q, (k, v) = normal(tokens, 8, 256, dtype=dtype), normal(2, keys, 1, 256, dtype=dtype)
    k[valid:], v[valid:] = torch.nan, torch.nan
    assert_as_defined(call(nn.attention, q, k, v, valid=torch.tensor([valid], dtype=torch.int32)), GPU)


def test_the_policy_s_other_shapes():
    residual, parts, style = (normal(*shape, dtype=torch.float32) for shape in ((10, 1024), (16, 10, 1024), (3072,)))
    for given in (
        call(nn.attention, *normal(3, 256, 3, 16, 72).unbind(2)),
        call(nn.patchify, normal(2, 3, 224, 224, dtype=torch.float32).movedim(1, -1), out_dtype=torch.half),
        call(nn.geglu, normal(560, 32768)),
        call(nn.rope_cache, normal(560, 2560), rope_table(560, 256), *normal(2, 570, 256), heads=8),
        call(add_parts_rms_norm_, residual, parts, gate=gates(1024), style=style, out_dtype=torch.half),
    ):
        assert_as_defined(given, GPU)


def test_more_elements_than_32_bits_can_count(require_memory):
    require_memory(16)
    x = torch.ones(2**21 + 3, 1024, dtype=torch.half, device=GPU)
    last = x[-1].normal_().clone()
    assert torch.equal(nn.rms_norm(x)[-1], nn.rms_norm(last))
    assert torch.equal(nn.gelu(x)[-1], nn.gelu(last))
    assert torch.equal(nn.geglu(x)[-1], nn.geglu(last))
    assert_near(nn.rms_norm(x.view(-1))[-1024:], last, slack=1e-3)
    x[-1, -1] = 896
    assert nn.quantize_fp8(x)[1].item() == 2

    qkv, position = normal(2, 3 * 512).cuda(), torch.tensor(len(x) - 1, dtype=torch.int32, device=GPU)
    nn.rope_cache(qkv, rope_table(2, 512).cuda(), x[:, :512], x[:, 512:], heads=1, position=position)
    assert torch.equal(x[-1, 512:], qkv[0, 1024:])


def test_a_graph_reads_its_inputs_scales_and_positions_anew():
    calls = [each.to(GPU) for each in a_call_of_each().values()]
    for each in calls:
        each.to(GPU)()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = [each() for each in calls]
    for _ in range(2):
        for x in tensors_in(calls):
            x.uniform_(0.5, 2) if x.is_floating_point() else x.add_(1)
        eager = [each.to(GPU) for each in calls]
        graph.replay()
        expected = [each() for each in eager]
        assert all(map(have_equal_bits, tensors_in((results, calls)), tensors_in((expected, eager))))


def test_each_kernel_of_a_chain_waits_for_the_last():
    """Kernels start before the one ahead has finished, and memory is reused at once."""

    def chain(after_each):
        x, (weight, style) = start.clone(), (each.clone() for each in terms)
        for _ in range(10):
            weight = after_each(nn.silu(weight))
            y = after_each(nn.layer_norm(x, weight, weight))
            y, gate = after_each(nn.add_rms_norm_(x, y, style=style))
            after_each(nn.add_(x, after_each(nn.gelu(y)), gate=gate))
            _, scale = after_each(nn.quantize_fp8(x))
            x = after_each(nn.rms_norm(x, out_scale=scale))
        return x

    def replayed(graph):
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(20):
                graph.replay()
            torch.cuda.current_stream().synchronize()

    def waited_for(result):
        torch.cuda.synchronize()
        return result

    start, terms = normal(560, 2048).cuda(), (normal(2048).cuda(), normal(3 * 2048).cuda())
    expected, graphs, results = chain(waited_for), [torch.cuda.CUDAGraph() for _ in range(3)], []
    for graph in graphs:
        with torch.cuda.graph(graph):
            results.append(chain(lambda result: result))
    with ThreadPoolExecutor() as pool:
        list(pool.map(replayed, graphs))
    assert expected.isfinite().all()
    assert all(have_equal_bits(result, expected) for result in results)


RAGGED_SIZES = """
import sys
sys.path.append(sys.argv[1])
from support.transformer import a_call_of_each
for each in a_call_of_each(rows=5, width=1160).values():
    each.to("cuda")()
"""


def test_compute_sanitizer_finds_no_stray_address_at_ragged_sizes(require_type):
    require_type(E4M3)
    assert_sanitizer_finds_nothing("memcheck", "-c", RAGGED_SIZES, str(Path(__file__).parents[1]))
