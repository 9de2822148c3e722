import itertools

import pytest

from seafec.check import timing


def test_runs_take_turns_and_a_stall_does_not_move_the_median(monkeypatch):
    now, order = [0.0], []

    def run(name, durations):
        def call():
            order.append(name)
            now[0] += next(durations)

        return call

    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])
    stalling = itertools.chain([0.03, 5.0], itertools.repeat(0.03))
    runs = {"quick": run("quick", itertools.repeat(0.001)), "slow": run("slow", stalling)}
    assert timing.median_seconds(runs, 0.5) == pytest.approx({"quick": 0.001, "slow": 0.03})
    assert [name for name, _ in itertools.groupby(order)] == ["quick", "slow"] * 6
