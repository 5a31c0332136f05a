"""Seeded random computations, which can be run as plain calls or built as a graph."""

import random
from typing import NamedTuple

import torch

import trilith
from trilith import blas


class Call(NamedTuple):
    function: object
    operands: tuple
    """Numbers of matrices: the given ones, and after them each call's result."""
    options: dict
    written: int | None = None


def random_calls(seed, given, count, n, with_pytorch):
    """Every call keeps the entries' size, so that a long run neither overflows nor fades."""
    choose, calls = random.Random(seed), []
    small, whole = {"alpha": 0.1 / n**0.5, "beta": 1}, {"alpha": n**-0.5}
    for _ in range(count):
        fresh = [given + place for place, call in enumerate(calls) if call.written is None]
        a, b, c = choose.sample([*range(1, given), *fresh[-given:]], 3)  # matrix 0 stays a well-conditioned factor
        kinds = [
            Call(blas.gemm, (a, b, c), small, c),
            Call(blas.gemm, (a, b), whole),
            Call(blas.geam, (a, b), {"alpha": 0.6, "beta": 0.8}),
            Call(blas.syrkx, (a, b, c), {"upper": False, **small}, c),
            Call(blas.symm, (a, b), {"upper": False, **whole}),
            Call(blas.trsm, (0, b), {"upper": False}),
            Call(trilith.cholesky_solve, (a, 0), {}),
        ]
        if with_pytorch:
            kinds += [Call(torch.Tensor.lerp_, (c, a), {"weight": 0.25}, c), Call(torch.addmm, (c, a, b), small)]
            kinds += [Call(torch.randn_like, (a,), {})]
        calls.append(choose.choice(kinds))
    return calls


def fill_randomly(matrices):
    n = len(matrices[0])
    for matrix in matrices:
        matrix.normal_()
    matrices[0].div_(n).fill_diagonal_(1)


def call_eagerly(calls, matrices):
    """Returns the given matrices and the results."""
    values = list(matrices)
    for call in calls:
        values.append(call.function(*(values[number] for number in call.operands), **call.options))
    return values


def as_graph(calls, matrices, streams):
    """With an edge between every two calls that share a matrix which one of them writes."""
    graph, values = trilith.Graph(streams), list(matrices)
    for call in calls:
        task = graph.task(call.function, *(values[number] for number in call.operands), **call.options)
        for other, earlier in zip(calls, values[len(matrices) :], strict=False):
            if other.written in call.operands or call.written in other.operands:
                earlier.precede(task)
        values.append(task)
    return graph


def assert_runs_give_eager_bits(calls, matrices, streams, runs):
    graph = as_graph(calls, matrices, streams)
    for run in range(runs):
        fill_randomly(matrices)
        torch.manual_seed(run)
        expected = torch.stack(call_eagerly(calls, [matrix.clone() for matrix in matrices]))
        torch.manual_seed(run)
        graph.run()
        assert torch.equal(torch.stack([*matrices, *(task.result for task in graph.tasks)]), expected)
    assert expected.isfinite().all()
    assert expected.std(dim=(1, 2))[1:].min() > 0.1
