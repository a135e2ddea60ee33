"""With any one private API of torch_xla removed or changed, the program gives the same results."""

import gc
import re
from pathlib import Path

import pytest
import torch
import torch_xla
from torch_xla import stablehlo
from torch_xla.core import xla_builder

from debug_agent import adapters
from debug_agent.adapters.core.session import session
from debug_agent.adapters.torch_xla import compat, export_stablehlo, reductions
from tests.adapters.torch_xla.lazy_programs import FOR_SHARDS, changed, mlp, removed

CONFIG = """
    [probe.p]
    match = "0"
    tensors = ["output", "grad"]
    actions = ["checksum", "dump", "name"]
    [explain]
    executions = true
    compilations = true
    print_ranks = "9"
"""
ONLY_WRAPPED = compat.WRAPPED.keys() - {"_xla_sync_multi", "_xla_get_cpu_tensors"}
CALLED = [
    name
    for name in compat.SYMBOLS
    if name not in FOR_SHARDS and name.rpartition(".")[2] not in {*ONLY_WRAPPED, "_destroy"}
]
"""Those that `program` makes us call before `detach`. test_spmd.py changes those for shards."""

doubled = torch.compile(lambda x: x * 2, backend="openxla")


def program():
    model = mlp().to("xla")
    adapters.attach(model)
    model(torch.ones(3, 4).to("xla")).square().sum().backward()
    torch_xla.sync()
    adapters.note(weight=model[2].bias.grad.sum())
    with torch.no_grad():
        read = model(torch.ones(3, 4).to("xla")).cpu()
        (scalar := model(torch.ones(3, 4).to("xla")).sum()).item()
        adapters.note(scalar=scalar)
        output = model(torch.ones(3, 4).to("xla"))
        torch_xla.sync()
        adapters.note(scalar=scalar)
        _kept = model(torch.ones(3, 4).to("xla"))
        compiled = doubled(torch.ones(2).to("xla"))
        many = torch_xla.core.xla_model._maybe_convert_to_cpu([output])
    torch_xla.sync(wait=True)
    return [t.tolist() for t in (model[0].weight.grad, read, output, scalar, compiled, *many)]


@pytest.fixture(scope="module")
def expected():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DEBUG_AGENT_DISABLE", "1")
        results = program()
    gc.collect()
    gc.freeze()  # `[explain]` goes through all other objects at each attach
    yield results
    gc.unfreeze()


@pytest.fixture(autouse=True)
def as_users_run_it(monkeypatch):
    monkeypatch.delenv("DEBUG_AGENT_STRICT")
    yield
    adapters.detach()
    monkeypatch.undo()
    compat.look_up()


def state():
    assert adapters.flush(180)
    return session.runtime.reporter.build().frameworks["torch_xla"]


def is_incompatible(reason):
    """The adapter for torch uses some of the same names, and then gives up first."""
    if session.runtime.reporter.build().frameworks["torch"].startswith("incompatible"):
        return reason.startswith("torch._C.") and "it needs the adapter for torch" in state()
    return f"incompatible: {reason}" in state()


def test_nothing_is_incompatible_in_this_version(watch, expected):
    watch(CONFIG)
    assert program() == expected
    assert "incompatible" not in state()
    assert watch.status()["problems"] == []


def test_status_says_what_is_gone_and_counts_the_losses(watch, expected):
    with removed("torch_xla._XLAC._xla_step_marker"):
        watch(CONFIG)
    assert program() == expected
    status = watch.status()
    assert "incompatible: torch_xla._XLAC._xla_step_marker is gone" in str(status["frameworks"])
    assert status["probes"][0]["dropped"] > 0


def test_a_function_that_is_gone(watch, expected):
    for name in compat.SYMBOLS:
        with removed(name):
            watch(CONFIG)
        assert program() == expected, name
        assert is_incompatible(f"{name} is gone")


def test_a_function_that_wants_other_arguments(watch, expected):
    for name in CALLED:
        with changed(name):
            watch(CONFIG)
        assert program() == expected, name
        assert is_incompatible(f"{name} has changed")
        assert not compat.bindings._get_ir_debug(), name


@pytest.mark.parametrize("name", compat.WRAPPED)
def test_a_wrapped_function_that_is_given_other_arguments(watch, expected, monkeypatch, name):
    seen = []
    with monkeypatch.context() as patch:
        patch.setattr(compat.bindings, name, lambda *args, **kwargs: seen.append((args, kwargs)))
        watch(CONFIG)
        getattr(compat.bindings, name)("new", [], option=1)
        assert seen == [(("new", []), {"option": 1})]
        assert ("incompatible" in state()) == bool(compat.WRAPPED[name])
        adapters.detach()


@pytest.mark.parametrize(
    ("owner", "name", "replacement"),
    [
        (torch.library, "get_kernel", lambda *_: object()),
        (xla_builder, "mkop", None),
        (torch_xla.core.xla_model, "_get_device_context", object),
    ],
    ids=["call_boxed", "ShifRight", "step_closures"],
)
def test_a_member_that_is_gone(watch, expected, monkeypatch, owner, name, replacement):
    real = getattr(owner, name)
    if name == "mkop":
        reductions._computation.cache_clear()
        replacement = lambda op, *a, **k: real(op.replace("ShifRight", "Gone"), *a, **k)  # noqa: E731
    monkeypatch.setattr(owner, name, replacement)
    watch(CONFIG)
    if name == "_get_device_context":  # torch_xla itself still needs the real one
        monkeypatch.setattr(owner, name, real)
    assert program() == expected
    assert "incompatible" in state()


@pytest.mark.parametrize(
    "name",
    [
        "torch_xla._XLAC._get_xla_all_numbers_special_scalars",
        "torch_xla._XLAC._set_xla_custom_op_name_prefix",
    ],
)
def test_an_export_goes_on_without_origins(caplog, name):
    model, x = mlp(), torch.ones(3, 4)
    with changed(name):
        compat.look_up()
        exported = export_stablehlo(torch.export.export(model, (x,)))
    assert isinstance(exported, stablehlo.StableHLOGraphModule)
    torch.testing.assert_close(exported(x).cpu(), model(x))
    assert (exported.origins, "incompatible" in caplog.text) == ({}, True)


def test_only_compat_names_private_parts_of_the_frameworks():
    for file in Path(compat.__file__).parent.rglob("*.py"):
        if file.name != "compat.py":
            assert not re.findall(
                r"\b(?:torch|torch_xla|xla_\w+|stablehlo)\._[^_]", file.read_text()
            )
