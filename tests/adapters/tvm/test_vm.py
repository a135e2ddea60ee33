"""`instrument_vm` and `attach(vm)`."""

import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.relax.frontend import nn

from debug_agent import adapters
from debug_agent.adapters.tvm import instrument_vm, kernels, machines
from tests import reference
from tests.adapters.tvm import building
from tests.adapters.tvm.building import (
    DOWN,
    EVERYTHING,
    HIDDEN,
    RAISED,
    RESULT,
    UP,
    Mlp,
    X,
    assert_close,
    export,
    forward,
    fused,
    machine,
    tensors,
)

RELU = '[probe.relu]\ntype = "relu"\nactions = ["dump"]\ntensors = ["input", "output"]'


@pytest.fixture(scope="module")
def executable():
    return tvm.compile(export(Mlp(), rows="rows"), "llvm")


@pytest.fixture
def vm(executable):
    return relax.VirtualMachine(executable, tvm.cpu())


def test_a_histogram_is_that_of_the_dump(watch, vm):
    watch(RELU.replace('"dump"', '"dump", "histogram"'), vm)
    forward(vm)
    rows = watch.rows("FROM histograms ORDER BY seq")
    assert len(rows) == 2
    for row, dump in zip(rows, watch.dumps(), strict=True):
        reference.assert_histogram(row, dump["value"])


@pytest.mark.parametrize("way", ["attach", "instrument_vm", "found"])
def test_each_kernel_call_is_a_site(watch, executable, vm, way):
    config = EVERYTHING.replace('"dump"', '"dump", "trace"')
    if way == "attach":
        watch(config, vm)
    elif way == "instrument_vm":
        assert instrument_vm(vm) is vm
        watch(config)
    else:
        watch(config)
        vm = relax.VirtualMachine(executable, tvm.cpu())
    for _ in range(2):
        assert_close(forward(vm), RESULT)

    dumps, stats = watch.dumps("step = 1"), watch.stats("step = 1")
    expected = [UP.T, RAISED, HIDDEN, DOWN.T, RESULT, RESULT]
    for dump, row, array in zip(dumps, stats, expected, strict=True):
        assert_close(dump["value"], array)
        reference.assert_statistics(row, dump["value"])
    *inner, whole = watch.rows("SELECT * FROM spans WHERE step = 1 ORDER BY site = 'forward', seq")
    assert 0 < sum(span["duration_ns"] for span in inner) < whole["duration_ns"]
    adapters.detach()
    ran = [name for name in building.kernels(vm, lambda: forward(vm)) if name != "shape_func"]
    names = [f"forward.{name}#0" for name in ran]
    assert [row["site"] for row in dumps] == [*names, "forward"]
    assert [span["site"] for span in inner] == names


def test_an_edit_switches_kernels_and_a_call_with_none_on_is_not_followed(watch, vm, monkeypatch):
    followed = []
    original = kernels.KernelInstrument.__init__
    monkeypatch.setattr(
        kernels.KernelInstrument, "__init__", lambda *a: followed.append(step) or original(*a)
    )
    watch("", vm)
    for step in range(9):
        if step in (2, 7):
            watch.edit(RELU + "\nevery = 2" if step == 2 else "")
        forward(vm)
    assert followed == [0, 2, 4, 6]
    dumps = watch.dumps()
    assert [(row["step"], row["tensor"]) for row in dumps] == [
        (step, kind) for step in (2, 4, 6) for kind in ("input", "output")
    ]
    assert_close(dumps[0]["value"], RAISED)
    assert_close(dumps[1]["value"], HIDDEN)


def test_a_kernel_used_twice_and_one_with_two_outputs(watch):
    class Halves(nn.Module):
        def forward(self, x):
            return nn.split(nn.exp(nn.exp(x)), 2, axis=1)

    watch(EVERYTHING, {"net": (vm := machine(export(Halves())))})
    vm["forward"](*tensors(X))
    dumps = watch.dumps("site != 'net.forward'")
    assert [(row["site"], row["path"]) for row in dumps] == [
        ("net.forward.tir_exp#0", ""),
        ("net.forward.tir_exp#1", ""),
        ("net.forward.split#0", "0"),
        ("net.forward.split#0", "1"),
    ]
    assert_close(dumps[3]["value"], np.exp(np.exp(X))[:, 2:])


def test_packed_functions_that_return_a_tensor_or_work_in_place(watch):
    def negate(tensor):
        tensor.copyfrom(-tensor.numpy())

    tvm.register_global_func("double", lambda x: tensors(x.numpy() * 2)[0], override=True)
    tvm.register_global_func("negate", negate, override=True)
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType([3, 4], "float32"))
    with builder.function("main", [x], pure=False):
        doubled = builder.emit(relax.Call(relax.ExternFunc("double"), [x], ty_args=[x.ty]))
        builder.emit(relax.Call(relax.ExternFunc("negate"), [doubled], ty_args=[relax.AnyType()]))
        builder.emit_func_output(doubled)
    watch(EVERYTHING, vm := machine(builder.get()))
    vm["main"](*tensors(X))
    dumps = watch.dumps()
    assert [row["site"] for row in dumps] == ["main.double#0", "main.negate#0", "main"]
    for row, factor in zip(dumps, (2, -2, -2), strict=True):
        assert_close(row["value"], X * factor)


def test_a_module_with_sites_of_its_own_counts_each_step_once(watch):
    watch(EVERYTHING)
    vm = instrument_vm(machine(fused(export(building.inspected()))))
    forward(vm)
    forward(vm)
    assert watch.values("SELECT step FROM stats WHERE site = 'hidden' ORDER BY seq") == [0, 1]
    assert watch.values("SELECT DISTINCT step FROM stats WHERE site LIKE '%#0' ORDER BY 1") == [
        0,
        1,
    ]


def test_stateful_and_saved_calls(watch, vm):
    watch(RELU, vm)
    vm.set_input("forward", *tensors(X, UP, DOWN))
    vm.invoke_stateful("forward")
    assert_close(vm.get_outputs("forward").numpy(), RESULT)
    vm.save_function("forward", "saved", *tensors(X, UP, DOWN))
    assert_close(vm["saved"]().numpy(), RESULT)
    assert watch.values("SELECT DISTINCT step, site FROM dumps ORDER BY step") == [
        (0, "forward.relu#0"),
        (1, "saved.relu#0"),
    ]


def test_the_users_own_instrument_sees_the_same_calls(watch, executable, vm):
    def calls(machine):
        seen = []
        machine.set_instrument(lambda _f, name, before, *_: seen.append((str(name), before)))
        forward(machine)
        forward(machine)
        return seen

    expected = calls(relax.VirtualMachine(executable, tvm.cpu()))
    watch(RELU + '\nsteps = "0"', vm)
    assert calls(vm) == expected
    assert len(watch.dumps()) == 2


def test_an_error_in_the_model_comes_through_and_the_next_call_is_recorded(watch, vm):
    watch(RELU, vm)
    with pytest.raises(ValueError, match="ndim"):
        forward(vm, X[0])
    assert_close(forward(vm), RESULT)
    assert watch.values("SELECT DISTINCT step FROM dumps") == [1]


def test_a_function_fetched_too_early_is_reported(watch, vm):
    early = vm["forward"]
    watch(RELU, vm)
    assert_close(early(*tensors(X, UP, DOWN)).numpy(), RESULT)
    assert "fetch it again" in watch.status()["problems"][0]
    forward(vm)
    assert len(watch.dumps()) == 2


def test_compiled_mode_is_reported(watch):
    executable = relax.build(export(Mlp()), "llvm", exec_mode="compiled")
    watch(RELU, vm := relax.VirtualMachine(executable, tvm.cpu()))
    assert_close(forward(vm), RESULT)
    assert 'exec_mode="bytecode"' in watch.status()["problems"][0]


def test_a_vm_is_not_kept_alive_and_detach_restores_tvm(watch, executable):
    def hooked():
        return relax.build, relax.VirtualMachine.__init__, nn.exporter.Exporter.build

    before = hooked()
    watch(RELU, vm := relax.VirtualMachine(executable, tvm.cpu()))
    forward(vm)
    alive = weakref.ref(vm)
    del vm
    gc.collect()
    assert alive() is None
    assert hooked() != before
    adapters.detach()
    assert hooked() == before


def test_anything_but_a_vm_is_refused(executable):
    with pytest.raises(TypeError, match="not a VMExecutable; make one with"):
        instrument_vm(executable)


def test_a_span_does_not_wait_for_the_device_and_status_says_so(watch, monkeypatch):
    waits = []
    on_gpu = SimpleNamespace(dlpack_device_type=lambda: 2, sync=lambda: waits.append(1))
    for module in machines, kernels:
        monkeypatch.setattr(module, "tensors_in", lambda _: [("", SimpleNamespace(device=on_gpu))])
    vm = machine(export(Mlp()))
    watch('[probe.time]\nmatch = "**"\nactions = ["trace"]', vm)
    assert_close(forward(vm), RESULT)
    assert watch.values("SELECT count(*) FROM spans") == [6]
    assert waits == []
    assert "the time of the dispatch" in str(watch.status()["frameworks"])
