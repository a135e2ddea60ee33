"""Work and memory follow what has changed, not how large or how old the run is."""

import cProfile
import difflib
import gc
import pstats
import sys

import torch
from torch import nn

from debug_agent import adapters
from debug_agent.adapters.core.model import schedule
from debug_agent.adapters.core.session import session


def calls_made_by(work):
    """A count, unlike a time, is the same on every machine."""
    with cProfile.Profile() as profile:
        work()
    return pstats.Stats(profile).total_calls


def with_idle_modules(count):
    model = nn.Linear(2, 2)
    model.idle = nn.ModuleList(nn.Identity() for _ in range(count))
    return model


def test_a_loss_module_made_in_each_step_costs_the_same_beside_any_model(watch):
    def step():
        nn.MSELoss()(model(torch.ones(2)), torch.ones(2))

    counts = []
    for size in (10, 2000):
        watch("")
        model = with_idle_modules(size)
        step(), step()
        counts.append(calls_made_by(step))
    assert counts[1] < 1.5 * counts[0]


def test_an_edit_matches_only_its_own_probe_against_the_sites(watch):
    def probes(count):
        return "".join(f'[probe.p{n}]\nmatch = "nothing{n}"\n' for n in range(count))

    counts, model = [], with_idle_modules(1000)
    for before in (1, 40):
        watch(probes(before), model)
        watch.edit(probes(before + 1))
        counts.append(calls_made_by(adapters.step))
    assert counts[1] < 1.5 * counts[0]


def test_a_step_does_not_revisit_the_sites_of_earlier_steps(watch):
    def ten_steps():
        for _ in range(10):
            adapters.inspect(torch.ones(1), f"batch{next(numbers)}")
            adapters.step()

    numbers = iter(range(10**6))
    watch('[probe.p]\nmatch = "**"\nevery = 10')
    counts = [calls_made_by(ten_steps) for _ in range(100)]
    assert counts[-1] < 1.5 * counts[1]


def test_names_are_not_searched_again_for_each_new_site(watch, monkeypatch):
    searches = []
    monkeypatch.setattr(difflib, "get_close_matches", lambda *_, **__: searches.append(1) or [])
    watch('[probe.p]\nmatch = "typo"')
    for number in range(500):
        adapters.inspect(torch.ones(1), f"batch{number}")
        adapters.step()
        session.runtime.reporter.build()
    assert 0 < len(searches) < 60


def test_a_step_that_never_ends_holds_no_more_as_it_goes_on(watch):
    def serve(requests):
        for _ in range(requests):
            model(torch.ones(2, requires_grad=True))
        gc.collect()
        return sys.getallocatedblocks()

    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
    watch('[rule.r]\nwhen = "nonfinite"\nthen = "dump"\n[step]\nsource = "user"', model)
    before = serve(1000)
    assert serve(5000) - before < 2500


def test_a_step_that_never_ends_is_judged_as_its_buffers_fill(watch):
    watch('[rule.r]\nwhen = "nonfinite"')
    adapters.inspect(torch.tensor(torch.nan), "x")
    adapters.inspect([torch.ones(1)] * 100_000, "y")
    assert watch.values("SELECT step, site FROM events WHERE kind = 'rule'") == [(0, "x")]


def test_an_edit_reaches_a_script_that_only_evaluates(watch, monkeypatch):
    monkeypatch.setattr(schedule, "OVERDUE_SECONDS", 0)
    model = nn.Sequential(nn.Linear(2, 2))
    _unused = torch.optim.SGD(model.parameters())
    watch("", model)
    model(torch.ones(2))
    watch.edit('[probe.p]\nmatch = "0"\ntensors = ["input"]')
    for _ in range(schedule.OVERDUE_CALLS + 2):
        model(torch.ones(2))
    assert [row["step"] for row in watch.stats()] == [0, 0, 0]
