"""Calls that are recorded once and run on new data: by torch.compile, and by a task graph."""

import torch
from rules.calls import assert_same_bits
from rules.catalogue import for_entries
from support.transformer import tensors_in

import trilith


@for_entries()
def test_a_call_compiles_whole_and_writes_its_outputs(entry):
    torch.compiler.reset()
    call = entry.call().with_out()
    twin, compiled = call.clone(), torch.compile(call.function, fullgraph=True, backend="aot_eager")
    assert_same_bits(tensors_in(compiled(**call.arguments)) + call.tensors(), twin.results() + twin.tensors())


@for_entries(lambda entry: not entry.waits)
def test_each_run_of_a_task_graph_is_one_call_on_that_run_s_data(quick_device, entry):
    call, graph = entry.call(quick_device), trilith.Graph()
    task = graph.task(call.function, **call.arguments)
    for _ in range(2):
        call.load(twin := entry.call(quick_device))
        graph.run()
        assert_same_bits(tensors_in(task.result) + call.tensors(), twin.results() + twin.tensors())
