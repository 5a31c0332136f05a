import torch

from trilith._bench import timing


def test_contenders_take_turns_and_one_slow_round_does_not_count(monkeypatch):
    clock, order = [0.0], []
    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])

    def contender(name, seconds):
        def call(each):
            order.append((name, each))
            clock[0] += seconds + (len(order) in (1, 5))  # in the warm-up, and in the first round

        return call

    times = timing.median_seconds({"a": contender("a", 1), "b": contender("b", 3)}, [0, 1], torch.device("cpu"))
    assert times == {"a": 1, "b": 3}
    assert order == [("a", 0), ("a", 1), ("b", 0), ("b", 1)] * 4
