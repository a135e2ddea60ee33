"""Signal handlers run on top of whatever code they interrupt, ours included."""

import functools
import signal
import sys
import traceback
import weakref

import pytest
import torch

from debug_agent.adapters.core.base.budget import Lease
from debug_agent.adapters.core.base.guard import Guard
from debug_agent.adapters.core.session import session
from tests.harness import ROOT

WATCHING = """
    [probe.p]
    match = "**"
    tensors = ["input", "output", "grad", "weight"]
    actions = ["stats", "trace"]
    [rule.r]
    when = "spike"
    factor = 1e9
"""

TRAINING = """
    import gc, os, random, signal, torch
    from debug_agent import adapters

    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(8)))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

    def train(steps):
        for _ in range(steps):
            model(torch.ones(2))
            optimizer.step()

    def signal_soon(chance=random.Random(0)):
        signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, 2e-3))
"""


class Preempted(Exception):
    pass


def plain(number, frame):
    raise Preempted


def forgetful(number, frame):
    del number, frame
    raise Preempted


def only_once(*arguments):
    signal.signal(arguments[0], signal.SIG_IGN)
    plain(None, None)


class Stateful:
    def __call__(self, number, frame):
        del number, frame
        raise Preempted


@pytest.mark.parametrize(
    "handler", [plain, forgetful, only_once, functools.partial(forgetful), Stateful()]
)
def test_the_guard_lets_through_what_a_handler_raises_and_nothing_else(handler, monkeypatch):
    monkeypatch.delenv("DEBUG_AGENT_STRICT")
    guard, before = Guard(), signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(Preempted), guard:
            signal.raise_signal(signal.SIGUSR1)
        assert not guard.problems
        with guard:
            raise Preempted
        assert len(guard.problems) == 1
    finally:
        signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize("handler", [plain, signal.default_int_handler])
def test_the_guard_lets_through_an_error_that_quotes_a_handlers(handler, monkeypatch):
    monkeypatch.delenv("DEBUG_AGENT_STRICT")
    guard, before = Guard(), signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises((Preempted, KeyboardInterrupt)) as first:
            signal.raise_signal(signal.SIGUSR1)
        with pytest.raises(ValueError, match="cannot compare"), guard:
            raise ValueError("cannot compare:\n" + "".join(traceback.format_exception(first.value)))
        assert not guard.problems
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_a_handlers_exception_reaches_the_program_wherever_it_lands(agent):
    source = """
    class Preempted(Exception):
        pass

    def preempt(number, frame):
        raised.append(frame.f_code.co_filename)
        raise Preempted

    signal.signal(signal.SIGALRM, preempt)
    adapters.attach(model, required=True)
    train(3)
    raised = []
    for count in range(1, 2001):
        try:
            signal_soon()
            while len(raised) < count:
                train(1)
            print("lost in", raised[-1])
        except Preempted:
            pass
    assert sum("adapters" in file for file in raised) > 200
    adapters.step(10**9)
    train(1)
    """
    ended = agent.start(WATCHING).python(TRAINING + source, env={"DEBUG_AGENT_STRICT": None})
    assert ended.stdout == ""
    outputs = "SELECT count(*) FROM stats WHERE step = 1e9 AND tensor = 'output'"
    assert agent.values(outputs) == [9]


def test_a_handlers_exception_survives_backward_passes_and_objects_that_die(agent):
    """Python ignores what is raised in `__del__` and in a weak reference's callback."""
    config = """
    [probe.dumps]
    match = "x"
    actions = "call"
    callback = "unknown"
    [probe.ops]
    match = "block"
    op = "*"
    [step]
    source = "user"
    """
    source = """
    def time_out(number, frame):
        raised.append(frame.f_code.co_filename)
        raise chance.choice([TimeoutError, ValueError, RuntimeError])("preempted")

    def work():
        x = torch.ones(2, 3, 2, requires_grad=True)
        with adapters.scope("block"):
            y = adapters.inspect(x + 1, "x")
        loss = torch.nn.L1Loss()(model[0](y), x)
        loss.backward()
        adapters.note(loss=loss)
        del x, y, loss
        adapters.step()

    signal.signal(signal.SIGALRM, time_out)
    adapters.attach(required=True)
    model(torch.ones(2)), work()
    raised, chance = [], random.Random(0)
    gc.freeze()
    for count in range(1, 2001):
        gc.collect()  # whatever the last exception has cut short
        try:
            signal_soon()
            while len(raised) < count:
                work()
            print("lost in", raised[-1])
        except Exception as error:
            if "preempted" not in str(error):
                print(repr(error), "after a signal in", raised[-1])
    assert sum("adapters" in file for file in raised) > 200
    """
    agent.start(WATCHING + config)
    assert agent.python(TRAINING + source, env={"DEBUG_AGENT_STRICT": None}).stdout == ""


def test_no_python_code_runs_when_our_objects_die(watch):
    watch('[probe.p]\nmatch = "**"\ntensors = "grad"\n[step]\nsource = "user"')
    doomed = [Lease.take(session.runtime.recorder.budget, 100), torch.nn.Identity()]
    doomed.append(doomed[1](torch.ones(1, requires_grad=True)))
    references, called = list(map(weakref.ref, doomed)), []
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code))
    doomed.clear()
    sys.setprofile(None)
    # Once it has run, Dynamo has a callback of its own on every module.
    called = [code for code in called if "_dynamo" not in code.co_filename]
    assert (called, [reference() for reference in references]) == ([], [None] * 3)
    assert session.runtime.recorder.budget.used == 0


def test_flush_and_detach_work_in_a_handler(agent):
    source = """
    def save(number, frame):
        flushed.append(adapters.flush(60))
        if len(flushed) % 5 == 0:
            adapters.detach()

    signal.signal(signal.SIGALRM, save)
    flushed = []
    for count in range(1, 31):
        adapters.attach(model, required=True)
        adapters.step(count)
        signal_soon()
        while len(flushed) < count:
            train(1)
    assert flushed == [True] * 30
    """
    ended = agent.start(WATCHING).python(TRAINING + source, env={"DEBUG_AGENT_STRICT": None})
    assert "did not confirm" not in ended.stderr


def test_flush_works_in_a_handler_that_interrupts_any_line_of_ours(agent):
    """Chance seldom lands a signal inside a lock, so a trace function sends one on each line."""
    source = """
    import sys

    def save(number, frame):
        if not adapters.flush(30):
            print("flush failed in", seen[-1], flush=True)
            os._exit(0)

    def interrupt(frame, event, _):
        if "/adapters/" not in frame.f_code.co_filename:
            return None
        if event == "line" and (line := (frame.f_code.co_filename, frame.f_lineno)) not in seen:
            seen.append(line)
            signal.raise_signal(signal.SIGALRM)
        return interrupt

    signal.signal(signal.SIGALRM, save)
    seen = []
    adapters.attach(model, required=True)
    train(2)
    sys.settrace(interrupt)
    train(1)
    sys.settrace(None)
    assert len(seen) > 100
    """
    ended = agent.start(WATCHING).python(TRAINING + source, env={"DEBUG_AGENT_STRICT": None})
    assert (ended.stdout, ended.stderr) == ("", "")


@pytest.mark.parametrize("error", ["TimeoutError", "KeyboardInterrupt"])
def test_a_signal_at_any_point_leaves_pytorch_and_our_names_as_they_were(agent, error):
    config = """
    [probe.ops]
    match = ["block", "1"]
    op = "*"
    [probe.named]
    match = ["block", "0"]
    actions = ["name"]
    [probe.updates]
    match = "0"
    tensors = ["update"]
    [step]
    source = "user"
    """
    source = f"""
    from torch import _C
    from tests.interrupts import interrupted

    def switches():
        hidden = _C._dispatch_tls_local_exclude_set()
        return torch.is_grad_enabled(), _C._is_torch_function_enabled(), str(hidden)

    def work():
        with adapters.scope("block"):
            x = adapters.inspect(torch.ones(2) + 1, "x")
        loss = model[1](model[0](x)).sum()
        loss.backward()
        adapters.note(loss=loss)
        optimizer.step()
        adapters.step()
        assert _C._len_torch_dispatch_stack() == 0

    adapters.attach(model, required=True)
    work(), work()
    before = switches()
    gc.disable()  # a collection would hide what waits for one
    for count, point in enumerate(interrupted(work, {error})):
        assert switches() == before, point
    assert count > 500
    """
    env = {"DEBUG_AGENT_STRICT": None, "PYTHONPATH": ROOT}
    assert agent.start(WATCHING + config).python(TRAINING + source, env=env).stderr == ""
    assert agent.values("SELECT DISTINCT site FROM stats WHERE site LIKE '%x'") == ["block.x"]
