import gc
import weakref
from functools import partial

import numpy as np
import pytest
import torch

import trilith
from trilith import ArgumentError, Graph, GraphError, blas


def logging_tasks(graph, log, names):
    return [graph.task(log.append, name).named(name) for name in names]


def test_nothing_runs_before_run_and_edges_come_before_the_order_of_adding():
    graph, log = Graph(), []
    d, c, b, a = logging_tasks(graph, log, "dcba")
    assert a.precede(b, c) is a
    assert d.succeed(b, c) is d
    assert not log
    graph.run()
    assert log == list("acbd")
    assert (a.successors, d.predecessors, graph.tasks) == ((c, b), (b, c), (d, c, b, a))
    assert repr(graph) == "<Graph of 4 tasks and 4 edges>"


def test_a_task_or_a_part_of_one_as_an_argument_adds_the_edge_wherever_it_stands():
    graph = Graph()
    made = [graph.task(lambda i=i: {"pair": (torch.full((2, 3), i), i)}) for i in range(3)]
    joined = graph.task(torch.cat, [made[0]["pair"][0].mT, made[1]["pair"][0].mT[:1]])
    last = graph.task(torch.add, joined, other=made[2]["pair"][1])
    graph.run()
    assert (joined.predecessors, last.predecessors) == (tuple(made[:2]), (joined, made[2]))
    assert last.result.tolist() == [[2, 2]] * 3 + [[3, 3]]


@pytest.mark.parametrize(
    "key", [[0, 1], range(2), True, ((0, 1), 0), np.arange(2), torch.tensor(0), slice(torch.tensor(1))], ids=repr
)
def test_a_part_of_a_tensor_is_a_view_whose_key_cannot_change(key):
    graph = Graph()
    made = graph.task(torch.zeros, 2, 2)
    graph.fill(made[None, ..., np.int64(1)][:, 1:], 5)
    graph.run()
    assert made.result.tolist() == [[0, 0], [0, 5]]
    graph.fill(made[key], 1).named("lost")
    with pytest.raises(GraphError, match=r"'lost' failed: .*integers and slices are needed"):
        graph.run()


@pytest.mark.parametrize("late", [0, 2])
def test_a_task_that_is_put_into_a_list_after_that_was_passed_is_refused(late):
    graph, pieces = Graph(), []
    graph.task(torch.ones, 1), graph.task(torch.cat, pieces), graph.task(torch.ones, 1)
    pieces.append(graph.tasks[late])
    with pytest.raises(GraphError, match=f"'cat#1' has no edge from 'ones#{late}'"):
        graph.run()


def test_a_function_gets_the_caller_s_own_list_and_a_keyword_named_function():
    graph, log = Graph(), []
    graph.task(lambda into, function: into.append(function), log, function=1)
    graph.run(2)
    assert log == [1, 1]


def test_names():
    graph, x = Graph(), torch.eye(2)
    tasks = [graph.task(partial(blas.syrk, upper=True), x), graph.task(torch.nn.ReLU(), x), graph.task(Graph())]
    assert [task.name for task in (*tasks, graph.fill(x, 0))] == ["syrk#0", "ReLU#1", "graph#2", "fill#3"]
    assert repr(tasks[0].named("gram")) == "<Task 'gram'>"


def test_a_cycle_is_named_and_nothing_runs():
    graph, log = Graph(), []
    _, b, c, d = logging_tasks(graph, log, "abcd")
    b.precede(c.precede(d.precede(b)))
    with pytest.raises(GraphError, match="cycle: 'b' -> 'c' -> 'd' -> 'b'"):
        graph.run()
    assert not log
    assert graph.to_dot().count("->") == 3


def test_a_task_s_edge_to_itself_is_a_cycle_also_inside_another_graph():
    inner, outer = Graph(), Graph()
    task = inner.task(print).named("loop")
    task.precede(task)
    outer.task(inner).named("part")
    with pytest.raises(GraphError, match="cycle: 'part/loop' -> 'part/loop'"):
        outer.run()


def test_a_graph_inside_another_runs_whole_between_its_neighbours_each_time_it_is_there():
    inner, outer, log = Graph(), Graph(), []
    logging_tasks(inner, log, "xy")
    last, middle, first = logging_tasks(outer, log, "cba")
    first.precede(outer.task(inner).precede(outer.task(Graph()).precede(middle)))
    middle.precede(outer.task(inner).precede(last))
    outer.run()
    assert log == list("axybxyc")


def test_a_long_chain_needs_no_deep_recursion():
    graph, total = Graph(), 0
    for _ in range(3000):
        total = graph.task(int.__add__, total, 1)
    graph.run()
    assert total.result == 3000


def test_a_dropped_graph_frees_its_tensors_without_the_collector():
    graph, x = Graph(), torch.eye(2)
    outer = Graph()
    outer.task(graph)
    task = graph.task(torch.neg, graph.task(blas.gemm, x, x))
    outer.run()
    watched = weakref.ref(x), weakref.ref(task.result)
    gc.disable()
    try:
        del graph, outer, task, x
        assert [each() for each in watched] == [None, None]
    finally:
        gc.enable()


def test_other_libraries_arrays_are_read_and_written_in_place():
    graph, a, c = Graph(), np.eye(2), np.zeros((2, 2))
    graph.task(blas.gemm, a, a, c, beta=1)
    graph.run()
    a *= 2
    graph.run()
    assert (c == 5 * np.eye(2)).all()


def inside_itself(graph, _):
    outer = Graph()
    outer.task(graph)
    graph.task(outer)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda graph, _: graph.task(torch.eye(2)), "function is a Tensor, but a callable or a Graph"),
        (lambda graph, task: graph.task(task), "function is a Task"),
        (lambda graph, _: graph.task(blas.syrk, torch.eye(2)), "syrk: missing a required .*'upper'"),
        (lambda graph, _: graph.task(trilith.cholesky, np.eye(2)[::-1]), "A has a negative stride"),
        (lambda graph, _: graph.fill(np.broadcast_to(0.0, (2,)), 1), "destination is an immutable ndarray"),
        (lambda graph, _: graph.task(trilith.cholesky, torch.eye(2).to_sparse()), "A is a sparse"),
        (lambda graph, _: graph.task(Graph(), 1), "takes no arguments"),
        (lambda graph, _: graph.task(graph), "cannot be inside itself"),
        (inside_itself, "cannot be inside itself"),
        (lambda graph, _: graph.task(print, [Graph().task(print)[0]]), "task 'print#0' of another graph"),
        (lambda _, task: task.precede(task, Graph().task(print)), "'print#0' is in another graph than 'only'"),
        (lambda _, task: task.succeed(task[0]), "has a Part, but a task is needed"),
        (lambda _, task: task[task], "not a task inside 'only'"),
        (lambda _, task: list(task), "'only' cannot be unpacked"),
        (lambda _, task: task.named(None), "name is None, but a string"),
        (lambda graph, _: graph.run(-1), "times is -1, but an integer from 0 up"),
        (lambda graph, _: graph.run(1.0), "times is 1.0"),
        (lambda graph, _: setattr(graph, "streams", 0), "streams is 0, but an integer from 1 up"),
        (lambda *_: Graph(True), "streams is True"),
    ],
)
def test_a_mistake_is_named_and_leaves_the_graph_as_it_was(mistake, message):
    graph, log = Graph(), []
    (task,) = logging_tasks(graph, log, ["only"])
    with pytest.raises(ArgumentError, match=message):
        mistake(graph, task)
    graph.run()
    assert (log, graph.tasks, graph.streams) == (["only"], (task,), 4)
