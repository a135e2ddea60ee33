"""With any one private part of TVM removed or changed, a model builds, runs and gives the same."""

import sys

import pytest
import torch
import tvm
import tvm_ffi
from tvm import relax
from tvm.relax.frontend import nn
from tvm.relax.frontend.nn import exporter
from tvm.relax.frontend.torch import exported_program_translator, from_exported_program

from debug_agent import adapters
from debug_agent.adapters.core.session import session
from debug_agent.adapters.tvm import compat, instrument_module, instrument_vm
from debug_agent.adapters.tvm.origins import Origins
from tests.adapters.tvm import building
from tests.adapters.tvm.building import EVERYTHING, RESULT, Mlp, assert_close, export, forward

CONFIG = f"{EVERYTHING}\n[graph.g]"
IMPORTER = exported_program_translator.ExportedProgramImporter
EXECUTABLES = []


def machine(mod):
    """Most cases end with one of a few modules, so each is compiled once."""
    known = next((built for old, built in EXECUTABLES if tvm_ffi.structural_equal(old, mod)), None)
    if known is None:
        EXECUTABLES.append((mod, known := tvm.compile(mod, "llvm")))
    return relax.VirtualMachine(known, tvm.cpu())


def with_taps():
    return forward(machine(instrument_module(export(building.inspected()))))


def with_kernel_sites():
    vm = instrument_vm(machine(export(Mlp())))
    vm.module["forward"](*building.tensors(building.X, building.UP, building.DOWN))
    forward(vm)
    return forward(vm)


def with_debug_calls():
    return building.forward_with_effects(machine(export(Mlp(nn.print_), debug=True)))


def is_called_by_us():
    return sys._getframe(2).f_code.co_filename == compat.__file__


def spoil(patch, owner, name, how):
    """Only for our own uses: in this version, TVM itself needs the real one."""
    inherited = next(
        (vars(c)[name] for c in getattr(owner, "__mro__", ()) if name in vars(c)), None
    )

    def spoiled():
        if how == "removed":
            raise AttributeError(name)
        return lambda *_, new_argument: None

    def get(instance):
        if is_called_by_us():
            return spoiled()
        return vars(instance)[name] if inherited is None else inherited.__get__(instance)

    if isinstance(owner, type):
        member = property(get, lambda instance, value: vars(instance).update({name: value}))
        patch.setattr(owner, name, member, raising=False)
    else:
        real = getattr(owner, name)
        patch.setattr(owner, name, lambda *a: spoiled()(*a) if is_called_by_us() else real(*a))


@pytest.fixture(autouse=True)
def as_users_run_it(monkeypatch):
    monkeypatch.delenv("DEBUG_AGENT_STRICT")
    monkeypatch.setattr(compat, "faults", {})


def says_incompatible():
    return "incompatible" in session.runtime.reporter.build().frameworks["tvm"]


def test_nothing_is_incompatible_in_this_version(watch):
    watch(CONFIG)
    for program in with_taps, with_kernel_sites, with_debug_calls:
        assert_close(program(), RESULT)
    assert not says_incompatible()


@pytest.mark.parametrize(
    ("owner", "name", "how", "program"),
    [
        (nn.Tensor, "_expr", "removed", with_taps),
        (relax.Var, "__chandle__", "removed", with_taps),
        (relax.Var, "__chandle__", "changed", with_taps),
        (relax.expr, "_update_type", "removed", with_taps),
        (relax.expr, "_update_type", "changed", with_taps),
        (relax.VirtualMachine, "_set_instrument", "removed", with_kernel_sites),
        (relax.VirtualMachine, "_set_instrument", "changed", with_kernel_sites),
        (tvm.runtime.Executable, "mod", "removed", with_kernel_sites),
    ],
)
def test_a_member(watch, monkeypatch, owner, name, how, program):
    spoil(monkeypatch, owner, name, how)
    watch(CONFIG)
    assert_close(program(), RESULT)
    assert "incompatible" in str(watch.status()["frameworks"])


@pytest.mark.parametrize(
    ("name", "program"),
    [
        (compat.NOTHING, with_kernel_sites),
        ("vm.builtin.make_tuple", with_kernel_sites),
        (compat.DEBUG_CALL, with_debug_calls),
    ],
)
def test_a_builtin_that_is_gone(watch, monkeypatch, name, program):
    find = tvm.get_global_func
    monkeypatch.setattr(tvm, "get_global_func", lambda n, **k: find(n.replace(name, "gone"), **k))
    watch(CONFIG, Mlp())  # with a model, VMs are left for `instrument_vm`
    assert_close(program(), RESULT)
    assert says_incompatible()


@pytest.mark.parametrize(
    ("owner", "name"), [(exporter, "Exporter"), (exporter.Exporter, "build"), (relax, "vm_build")]
)
def test_a_function_to_wrap_that_is_gone(watch, monkeypatch, owner, name):
    build = relax.build
    with monkeypatch.context() as patch:
        patch.delattr(owner, name)
        watch(CONFIG)
    assert_close(with_taps(), RESULT)
    assert says_incompatible()
    assert relax.build is build


def test_an_exporter_that_returns_something_else(watch, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(exporter.Exporter, "build", lambda *_, **options: options)
        watch(CONFIG)
        assert exporter.Exporter(debug=False).build(new=1) == {"new": 1}
        assert says_incompatible()
        adapters.detach()


def test_a_debug_builtin_that_is_given_other_arguments(watch):
    real, seen = tvm.get_global_func(compat.DEBUG_CALL), []
    tvm.register_global_func(compat.DEBUG_CALL, lambda *args: seen.append(args), override=True)
    try:
        watch(CONFIG)
        tvm.get_global_func(compat.DEBUG_CALL)(1, 2, 3, 4)
        assert (seen, says_incompatible()) == ([(1, 2, 3, 4)], True)
    finally:
        adapters.detach()
        tvm.register_global_func(compat.DEBUG_CALL, real, override=True)


def test_attributes_without_a_list_of_fields(watch, monkeypatch):
    mod = export(Mlp())
    watch(CONFIG)
    with monkeypatch.context() as patch:
        patch.setattr(compat, "type", lambda _: object, raising=False)
        instrumented = instrument_module(mod)
    assert_close(forward(machine(instrumented)), RESULT)
    assert says_incompatible()


@pytest.mark.parametrize("name", ["env", "from_exported_program", "ExportedProgramImporter"])
def test_a_part_of_the_torch_importer_that_is_gone(watch, monkeypatch, name):
    watch(CONFIG)
    if name == "env":
        spoil(monkeypatch, IMPORTER, name, "removed")
    else:
        with monkeypatch.context() as patch:
            patch.delattr(
                IMPORTER if hasattr(IMPORTER, name) else exported_program_translator, name
            )
            Origins()._wrap_importer(compat.TORCH_IMPORTER)
    x = torch.tensor([-1.0, 2.0])
    mod = instrument_module(from_exported_program(torch.export.export(torch.nn.ReLU(), (x,))))
    assert machine(mod)["main"](*building.tensors(x))[0].numpy().tolist() == [0, 2]
    assert says_incompatible()
