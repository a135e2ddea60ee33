"""Threads that run models, their own or a shared one."""

import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

THREADS, CALLS = 4, 50


@pytest.fixture(autouse=True)
def frequent_switches():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(usual)


class Net(nn.Module):
    def __init__(self, together):
        super().__init__()
        self.layer, self.together = nn.Linear(2, 2), together

    def forward(self, x):
        self.together.wait(60)  # so that all calls overlap
        return self.layer(x)


@pytest.mark.parametrize("shared", [False, True])
def test_every_call_has_its_rows_under_a_key_of_its_own(watch, shared):
    def work(number):
        for call in range(CALLS):
            models[number](torch.full([2], number * CALLS + call + 0.0))

    together = threading.Barrier(THREADS)
    models = [Net(together)] * THREADS if shared else [Net(together) for _ in range(THREADS)]
    watch('[probe.p]\ntype = "Linear"\ntensors = ["input", "output"]')
    with ThreadPoolExecutor(THREADS - 1) as pool:
        others = [pool.submit(work, number) for number in range(1, THREADS)]
        work(0)
        assert [other.result() for other in others] == [None] * (THREADS - 1)
    rows = watch.stats()
    assert sorted(r["mean"] for r in rows if r["tensor"] == "input") == list(range(THREADS * CALLS))
    keys = Counter((row["step"], row["site"], row["call"]) for row in rows)
    assert (len(keys), set(keys.values())) == (THREADS * CALLS, {2})
    assert len({row["site"] for row in rows}) == (1 if shared else THREADS)
