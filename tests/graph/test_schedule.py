import contextlib
import random
from collections import Counter

import pytest

from trilith import ArgumentError, Graph
from trilith.graph import parallel, sequential
from trilith.graph._schedule import schedule_of

DIAMOND = [(), (0,), (0,), (1, 2)]


def scattered(predecessors):
    return [random.Random(task).choice([3, 10, 99]) for task in range(len(predecessors))]


def ancestors_under(streams, waits):
    ancestors, last_on = [], {}
    for task, stream in enumerate(streams):
        direct = {*waits[task], last_on.get(stream)} - {None}
        ancestors.append(direct.union(*(ancestors[earlier] for earlier in direct)))
        last_on[stream] = task
    return ancestors


def test_the_diamond():
    assert schedule_of(DIAMOND, sequential) == ([0] * 4, [[]] * 4, [])
    assert schedule_of(DIAMOND, parallel(4)) == ([0, 0, 1, 0], [[], [], [0], [2]], [])


@pytest.mark.parametrize("stride", [1, 64], ids=["chain by chain", "level by level"])
@pytest.mark.parametrize("streams", [4, 64, 1000])
def test_independent_chains_share_the_streams_evenly_and_never_wait(streams, stride):
    predecessors = [(task - stride,) if task // stride % 4 else () for task in range(256)]
    schedule = schedule_of(predecessors, parallel(streams))
    assert set(Counter(schedule.streams).values()) == {256 // min(streams, 64)}
    assert not any(schedule.waits)


@pytest.mark.parametrize("policy", [sequential, parallel(2), parallel(5), scattered])
def test_the_waits_keep_every_edge_and_none_can_be_spared(policy):
    choose = random.Random(0)
    for _ in range(40):
        predecessors = [choose.sample(range(task), min(task, choose.randrange(4))) for task in range(20)]
        streams, waits, last_waits = schedule_of(predecessors, policy)
        streams, waits, needed = [*streams, 0], [*waits, last_waits], [*predecessors, range(20)]

        def keeps_every_edge(waits, streams=streams, needed=needed):
            return all(set(wanted) <= had for wanted, had in zip(needed, ancestors_under(streams, waits), strict=True))

        assert keeps_every_edge(waits)
        for task, awaited in enumerate(waits):
            for spared in awaited:
                assert not keeps_every_edge([*waits[:task], set(awaited) - {spared}, *waits[task + 1 :]])


def test_a_policy_cannot_change_the_edges():
    def consuming(predecessors):
        with contextlib.suppress(TypeError):
            predecessors[3] = ()
        return [0, 0, 1, 0]

    assert schedule_of(list(DIAMOND), consuming) == schedule_of(DIAMOND, parallel(4))


@pytest.mark.parametrize("answer", [None, [0, 0], [-1], [0.5], {0: 1}, {0}])
def test_a_policy_s_bad_answer_is_refused_before_anything_runs(answer):
    graph, log = Graph(lambda _: answer), []
    graph.task(log.append, 1)
    with pytest.raises(ArgumentError, match="the policy"):
        graph.run()
    assert not log
