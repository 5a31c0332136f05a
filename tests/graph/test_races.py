import contextlib
import itertools
import random
from functools import partial

import pytest
import torch

import trilith
from trilith import Graph, GraphError, blas, nn


@pytest.fixture
def matrices(quick_device):
    return torch.randn(4, 32, 32, device=quick_device)


@pytest.mark.parametrize(
    ("add_second", "use"),
    [
        (lambda graph, a, c: graph.task(trilith.cholesky_ex, c), "reads A"),
        (lambda graph, a, c: graph.task(trilith.cholesky_ex, c[31:, 31:]), "reads A"),
        (lambda graph, a, c: graph.task(blas.gemm, a, a, c.mT), "writes c"),
        (lambda graph, a, c: graph.task(blas.geam, c, a, out=c), "writes out"),
        (lambda graph, a, c: graph.task(blas.gemm, a, a, alpha=c[3, 3]), "reads alpha"),
        (lambda graph, a, c: graph.task(blas.gemm_batched, [a, a], [a, c]), "reads b_list"),
        (lambda graph, a, c: graph.task(blas.gemm_batched, [a], type("Tiles", (list,), {})([c])), "reads b_list"),
        (lambda graph, a, c: graph.task(partial(blas.syrk, c, upper=True)), "reads a"),
        (lambda graph, a, c: graph.task(trilith.cholesky_ex, a, out=(a + 0, c.view(torch.int32)[0, 0])), "writes out"),
        (lambda graph, a, c: graph.task(nn.add_, c, a), "writes residual"),
        (lambda graph, a, c: graph.copy(a + 0, c), "reads source"),
        (lambda graph, a, c: graph.fill(c[:, 5], 0), "writes destination"),
    ],
)
def test_a_race_names_both_tasks_before_anything_runs_and_an_edge_mends_it(matrices, add_second, use):
    graph, before, (a, c, *_) = Graph(), matrices.clone(), matrices
    first = graph.task(blas.gemm, a, a, c).named("first")
    second = add_second(graph, a, c).named("second")
    with pytest.raises(GraphError, match=f"task 'first' writes c and task 'second' {use}, which share memory"):
        graph.run()
    assert torch.equal(matrices, before)
    first.succeed(second)
    graph.run()
    torch.testing.assert_close(c, a @ a, rtol=0, atol=1e-4)


@pytest.mark.parametrize("make", [lambda a, c: (blas.gemm, a, a), lambda a, c: (torch.t, c)], ids=["new", "a view"])
def test_a_race_on_a_result_is_found(matrices, make):
    graph, (a, c, *_) = Graph(), matrices
    made = graph.task(*make(a, c))
    graph.task(blas.gemm, made.mT, a).named("reader")
    graph.fill(made[3], 0).named("writer")
    with pytest.raises(GraphError, match="'reader' reads a and task 'writer' writes destination"):
        graph.run()


def test_a_race_on_a_result_that_is_another_library_s_array():
    graph = Graph()
    made = graph.task(torch.ones(2, 2).numpy)
    graph.fill(made, 0), graph.fill(made[1], 1)
    with pytest.raises(GraphError, match="'fill#1' writes destination and task 'fill#2' writes"):
        graph.run()


def test_a_race_between_two_uses_of_one_graph(matrices):
    inner, outer = Graph(), Graph()
    inner.fill(matrices, 0).named("clear")
    outer.task(inner).named("one"), outer.task(inner).named("two")
    with pytest.raises(GraphError, match=r"'one/clear' writes .* 'two/clear' writes"):
        outer.run()


def test_tensors_without_memory_do_not_race():
    graph = Graph()
    for tensor in (torch.empty(0, 3), torch.empty(4, 4, device="meta")[1:], torch.ones(4, 4)[:, 2:2]):
        graph.fill(tensor, 0), graph.fill(tensor, 1)
    graph.run()


def test_random_blocks_of_one_matrix_race_just_when_a_count_of_entries_says_so():
    choose, verdicts = random.Random(0), []
    matrix, entries = torch.zeros(8, 8), torch.arange(64).view(8, 8)
    for _ in range(150):
        graph, uses, reaches = Graph(), [], set()
        for later in range(5):
            row, column, step = choose.randrange(6), choose.randrange(6), choose.choice([1, 2])
            block, writes = (slice(row, row + 3, step), slice(column, column + 3, step)), choose.random() < 0.4
            task = graph.fill(matrix[block], 1) if writes else graph.task(blas.geam, matrix[block], matrix[block])
            uses.append((set(entries[block].flatten().tolist()), writes))
            for earlier in range(later):
                if choose.random() < 0.3:
                    task.succeed(graph.tasks[earlier])
                    reaches |= {(earlier, later), *((first, later) for first, last in reaches if last == earlier)}
        unordered = [(uses[i], uses[j]) for i, j in itertools.combinations(range(5), 2) if (i, j) not in reaches]
        verdicts.append(any(one & other and (writes or also) for (one, writes), (other, also) in unordered))
        with pytest.raises(GraphError, match="share memory") if verdicts[-1] else contextlib.nullcontext():
            graph.run()
    assert 30 < sum(verdicts) < 120
