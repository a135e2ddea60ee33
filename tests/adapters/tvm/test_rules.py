"""Rules on TVM's sites."""

import signal

import numpy as np
import pytest
from tvm.relax.frontend import nn

from debug_agent import adapters
from debug_agent.adapters.tvm import instrument_module, instrument_vm
from debug_agent.adapters.tvm.gates import Gates
from debug_agent.agent.analysis.why import why
from tests.adapters.tvm.building import X, export, machine, tensors


class Root(nn.Module):
    def forward(self, x):
        return nn.sqrt(x * 2) + 1


def with_taps():
    return machine(instrument_module(export(Root())))


def with_kernels():
    return instrument_vm(machine(export(Root())))


either = pytest.mark.parametrize(
    ("build", "site"), [(with_taps, "forward.sqrt"), (with_kernels, "forward.tir_sqrt#0")]
)


@either
def test_why_names_the_first_nan_and_its_dumps_load(watch, build, site):
    watch('[rule.r]\nwhen = "nonfinite"\nthen = ["dump"]')
    vm = build()
    for x in (np.abs(X), np.abs(X), X, np.abs(X)):
        vm["forward"](*tensors(x))
    dumps = {row["tensor"]: row["value"] for row in watch.dumps(f"site = '{site}' AND step = 2")}
    fault = why(watch.agent.store(), watch.run).fault
    facts = [fault[key] for key in ("kind", "site", "step", "phase", "inputs_finite")]
    assert facts == ["nan", site, 2, "forward", True]
    np.testing.assert_array_equal(dumps["input"], X * 2)
    np.testing.assert_array_equal(np.isnan(dumps["output"]), X < 0)


def test_a_threshold_dumps_the_value_that_passed_it(watch):
    watch('[rule.r]\nwhen = "threshold"\nmatch = "forward.mul"\nabove = 50\nthen = ["dump"]')
    vm = with_taps()
    for factor in (1, 100, 1):
        vm["forward"](*tensors(X * factor))
    (dump,) = watch.dumps("tensor = 'output'")
    assert dump["step"] == 1
    np.testing.assert_array_equal(dump["value"], X * 100 * 2)


@either
def test_stop_comes_out_of_the_vm_as_itself(watch, build, site):
    watch('[rule.r]\nwhen = "nonfinite"\nthen = ["stop"]')
    vm = build()
    with pytest.raises(adapters.StopRun) as raised:
        for _ in range(50):
            vm["forward"](*tensors(X))
    assert raised.value.code == 3


def test_an_interrupt_that_lands_in_a_gate_stays_an_interrupt(watch, monkeypatch):
    watch("")
    vm = with_taps()
    monkeypatch.setattr(Gates, "enter", lambda *_: signal.default_int_handler(signal.SIGINT, None))
    with pytest.raises(KeyboardInterrupt):
        vm["forward"](*tensors(X))
