"""A model's own `debug_func` and `print_`."""

import pytest
import tvm
import tvm_ffi
from tvm.relax.frontend import nn

from debug_agent import adapters
from debug_agent.adapters.core.session import session
from tests.adapters.tvm.building import (
    HIDDEN,
    RESULT,
    Mlp,
    assert_close,
    export,
    forward_with_effects,
    fused,
    line_of,
    machine,
)

DEBUG_SITES = '[probe.own]\ntype = "debug_func"\nactions = ["stats", "dump"]'


@pytest.fixture(autouse=True)
def no_callbacks():
    session.callbacks.clear()


def printing(hidden):
    nn.print_(hidden)


def checking(hidden):
    nn.debug_func("check", hidden, hidden * 2, 7, 0.5, "text", hidden.shape[0])


@pytest.mark.parametrize("made", ["before attach", "after attach"])
def test_print_reaches_the_store_and_still_prints(watch, capfd, made):
    mod = fused(export(Mlp(printing), debug=True))
    if made == "before attach":
        watch(DEBUG_SITES, vm := machine(mod))
    else:
        watch(DEBUG_SITES)
        vm = machine(mod)
    for _ in range(3):
        assert_close(forward_with_effects(vm), RESULT)

    dumps = watch.dumps()
    assert [(row["site"], row["step"]) for row in dumps] == [("print_", step) for step in range(3)]
    assert_close(dumps[2]["value"], HIDDEN)
    source = line_of(printing, "nn.print_")
    assert watch.values("SELECT source FROM sites WHERE site = 'print_'") == [source]
    assert capfd.readouterr().out.count(f"{source}: shape = (3, 8)") == 3


@pytest.mark.parametrize(
    "config",
    ["", DEBUG_SITES, '[probe.own]\nmatch = "check"\nactions = ["call"]\ncallback = "check"'],
    ids=["no probe", "stored", "also called by a probe"],
)
def test_debug_func_calls_the_registered_callback_once(watch, config):
    records = []
    adapters.register_callback("check", records.append)
    watch(config)
    vm = machine(export(Mlp(checking), rows="rows", debug=True))
    forward_with_effects(vm)
    forward_with_effects(vm)
    assert adapters.flush()

    source = line_of(checking, "nn.debug_func")
    assert [(r.site, r.source, r.step) for r in records] == [("check", source, s) for s in (0, 1)]
    assert_close(records[1].value, HIDDEN)
    assert_close(records[1].extras[0], HIDDEN * 2)
    assert records[1].extras[1:] == (7, 0.5, "text", 3)
    stored = watch.dumps("step = 1")
    assert [row["path"] for row in stored] == (["0", "1"] if config == DEBUG_SITES else [])


def test_a_function_registered_with_tvm_still_runs_and_may_raise(watch):
    def check(source, hidden, *_):
        raise ValueError(f"{hidden.shape} at {source}")

    watch(DEBUG_SITES)
    tvm.register_global_func("check", check)
    try:
        with pytest.raises(ValueError, match=r"\(3, 8\) at .*test_debug_calls.py"):
            forward_with_effects(machine(export(Mlp(checking), debug=True)))
    finally:
        tvm_ffi.remove_global_func("check")
    assert_close(watch.dumps()[0]["value"], HIDDEN)


def test_a_name_that_nobody_knows_lists_the_known_ones(watch):
    adapters.register_callback("verify", print)
    watch("")
    vm = machine(export(Mlp(lambda _: nn.debug_func("verfiy", 1)), debug=True))
    assert_close(forward_with_effects(vm), RESULT)
    (problem,) = watch.status()["problems"]
    assert "no callback is registered as 'verfiy' (known: 'verify')" in problem

    adapters.detach()
    with pytest.raises(ValueError, match="verfiy is not found"):
        forward_with_effects(vm)


def test_print_beside_inspect_is_recorded_whichever_version_runs(watch):
    watch(DEBUG_SITES)
    model = Mlp(lambda hidden: printing(adapters.inspect(hidden, "hidden")))
    vm = machine(fused(export(model, debug=True)))
    forward_with_effects(vm)
    watch.edit('[probe.all]\nmatch = "**"')
    forward_with_effects(vm)
    assert watch.values("SELECT step, site FROM stats ORDER BY seq") == [
        (0, "print_"),
        (1, "hidden"),
        (1, "print_"),
    ]


@pytest.mark.parametrize(("look", "call"), [(printing, "nn.print_"), (checking, "nn.debug_func")])
def test_b16_an_export_without_debug_says_so(watch, look, call):
    watch("")
    with pytest.raises(RuntimeError, match="exported without debug=True") as raised:
        export(Mlp(look))
    assert line_of(look, call) in str(raised.value)
    assert "exported without debug=True" in watch.status()["problems"][0]
