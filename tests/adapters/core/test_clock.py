"""The step clock, and when a waiting plan takes effect."""

import pytest

from debug_agent.adapters.core.model import clock as clocks
from debug_agent.adapters.core.model import schedule as schedules
from debug_agent.adapters.core.model.plan import Plan


class Owner:
    pass


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(clocks, "HOLD_SECONDS", 600)
    return clocks.Clock()


def signal(clock, source, owner=None, name=""):
    if clock.follows(source, owner, name):
        clock.advance()
    return clock.current.step


def test_only_the_first_owner_counts_until_it_is_gone(clock):
    first, second = Owner(), Owner()
    assert [signal(clock, "optimizer", owner) for owner in (first, second, first)] == [1, 1, 2]
    del first
    assert signal(clock, "optimizer", second) == 3


def test_a_better_source_moves_what_came_before_into_step_0(clock):
    refs = []
    for _ in range(3):
        refs.append(clock.current)
        assert [clock.current.next_call("x"), clock.current.next_call("x", "recompute")] == [0, 0]
        signal(clock, "model")
    assert [ref.step for ref in refs] == [0, 1, 2]
    assert (signal(clock, "user"), signal(clock, "optimizer"), clock.source) == (1, 1, "user")
    assert [(ref.step, ref.held_until) for ref in refs] == [(0, 0)] * 3
    assert [ref.earlier_calls for ref in refs] == [{}, {"x": 1}, {"x": 2}]


def test_steps_that_may_have_been_sent_keep_their_numbers(clock, monkeypatch):
    monkeypatch.setattr(clocks, "HOLD_SECONDS", 0)
    signal(clock, "model")
    sent = clock.current
    signal(clock, "user")
    assert (sent.step, sent.earlier_calls) == (1, None)


def test_a_configured_source_is_the_only_one(clock):
    clock.configure("plan", "decode")
    names = ["prefill", "decode", "decode"]
    assert [signal(clock, "model", name=name) for name in names] == [0, 1, 2]
    assert signal(clock, "user") == 2


def test_a_new_plan_within_a_step_goes_on_counting_calls(clock):
    clock.advance(41)
    clock.current.next_call("x")
    clock.configure("new", "auto")
    assert (clock.current.step, clock.current.config, clock.current.next_call("x")) == (
        41,
        "new",
        1,
    )


def test_each_plan_starts_at_its_own_step_or_says_that_it_is_late():
    schedule, seen = schedules.Schedule(), []
    for name, step in [("a", None), ("b", 2), ("c", 3), ("d", 5)]:
        schedule.offer(Plan(name, from_step=step))
    for step in (0, 1, 2, 3, 7):
        schedule.advance_to(step)
        seen.append((schedule.plan.hash, schedule.applied_at, schedule.missed_step))
    assert seen == [("a", 0, None), ("a", 0, None), ("b", 2, None), ("c", 3, None), ("d", 7, 5)]


def test_a_slow_step_with_many_calls_is_not_taken_for_an_endless_one(monkeypatch):
    monkeypatch.setattr(schedules, "OVERDUE_SECONDS", 0)
    schedule = schedules.Schedule()
    schedule.offer(Plan("a"))
    assert not any(schedule.is_overdue(f"site {n}", 0) for n in range(100))
    assert not any(schedule.is_overdue("model", steps_per_second=0.01) for _ in range(100))
    assert schedule.is_overdue("model", steps_per_second=0)
