"""`adapters.inspect` in Relax modules."""

import ml_dtypes
import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm import relax
from tvm.relax.frontend import nn

from debug_agent import adapters
from debug_agent.adapters.tvm import instrument_module
from tests import reference
from tests.adapters.tvm.building import (
    DOWN,
    EVERYTHING,
    HIDDEN,
    RESULT,
    UP,
    Mlp,
    X,
    assert_close,
    export,
    forward,
    fused,
    inspected,
    instructions,
    kernels,
    line_of,
    machine,
    tensors,
)

CALL = '[probe.check]\nmatch = "hidden"\nactions = ["call"]\ncallback = "check"'


@pytest.mark.parametrize("pipeline", [lambda mod: mod, fused], ids=["default", "fused"])
def test_an_edit_switches_a_site_without_a_rebuild(watch, pipeline):
    watch("")
    vm = machine(pipeline(export(inspected())))
    outputs = [forward(vm)]
    watch.edit(EVERYTHING)
    outputs += [forward(vm), forward(vm)]
    watch.edit("")
    outputs.append(forward(vm))

    dumps = watch.dumps()
    assert [(row["site"], row["step"], row["call"]) for row in dumps] == [
        ("hidden", 1, 0),
        ("hidden", 2, 0),
    ]
    assert_close(dumps[0]["value"], HIDDEN)
    reference.assert_statistics(watch.stats()[0], dumps[0]["value"])
    for output in outputs:
        assert_close(output, RESULT)
    source = line_of(inspected, "adapters.inspect")
    assert watch.values("SELECT site, framework, source FROM sites") == [("hidden", "tvm", source)]


def test_with_taps_off_the_kernels_are_those_of_the_plain_model_and_python_is_entered_once(watch):
    class Elementwise(nn.Module):
        def forward(self, x):
            for index in range(4):
                x = adapters.inspect(nn.exp(x) * 0.1, f"layer.{index}")
            return x

    plain = machine(fused(export(Elementwise())))
    watch("")
    probed = machine(fused(export(Elementwise())))
    ran = instructions(probed, lambda: probed["forward"](*tensors(X)))
    (kernel,) = kernels(plain, lambda: plain["forward"](*tensors(X)))
    assert [name for name in ran if not name.startswith("vm.builtin.")] == [
        "debug_agent.adapters.tvm.enter",
        "forward_plain",
        kernel,
    ]


def test_a_callback_gets_the_source_line_and_every_kind_of_extra(watch):
    def look(hidden):
        rows = hidden.shape[0]
        adapters.inspect(hidden, "hidden", hidden + 1, 7, 0.1, 'é"', rows * 2, hidden.shape, None)

    records = []
    adapters.register_callback("check", records.append)
    watch(CALL)
    vm = machine(fused(export(Mlp(look), rows="rows")))
    forward(vm)
    forward(vm, X[:2])
    assert adapters.flush()

    assert [(r.site, r.step, r.source) for r in records] == [
        ("hidden", step, line_of(look, "adapters.inspect")) for step in (0, 1)
    ]
    for record, rows in zip(records, (3, 2), strict=True):
        assert_close(record.value, HIDDEN[:rows])
        assert_close(record.extras[0], HIDDEN[:rows] + 1)
        assert record.extras[1:] == (7, 0.1, 'é"', rows * 2, (rows, 8), None)


def test_an_extra_that_cannot_be_compiled_in_is_reported(watch):
    records = []
    adapters.register_callback("check", records.append)
    watch(CALL)
    forward(machine(export(Mlp(lambda hidden: adapters.inspect(hidden, "hidden", object(), 1)))))
    assert "cannot compile in a object" in watch.status()["problems"][0]
    assert records[0].extras == (None, 1)


def test_an_unregistered_callback_lists_the_known_ones(watch):
    adapters.register_callback("check", print)
    watch(CALL.replace('callback = "check"', 'callback = "chekc"'))
    assert_close(forward(machine(export(inspected()))), RESULT)
    note = watch.probe("check")["note"]
    assert "no callback is registered as 'chekc'" in note
    assert "'check'" in note


def test_nested_values_scopes_and_repeated_calls(watch):
    def look(hidden):
        with adapters.scope('block "1"/..'):
            adapters.inspect({"a": hidden, "b": [None, hidden * 2]}, "pair")
        adapters.inspect(hidden, "twice")
        adapters.inspect(hidden * 3, "twice")

    watch(EVERYTHING)
    forward(machine(fused(export(Mlp(look)))))
    dumps = watch.dumps()
    assert [(row["site"], row["path"], row["call"]) for row in dumps] == [
        ('block "1"/...pair', "a", 0),
        ('block "1"/...pair', "b.1", 0),
        ("twice", "", 0),
        ("twice", "", 1),
    ]
    for row, factor in zip(dumps, (1, 2, 1, 3), strict=True):
        assert_close(row["value"], HIDDEN * factor)


def test_a_subroutine_has_sites_and_is_no_step(watch):
    class Double(nn.Module):
        define_subroutine = True

        def forward(self, x):
            return adapters.inspect(x * 2, "doubled")

    class Outer(nn.Module):
        def __init__(self):
            self.double = Double()

        def forward(self, x):
            return self.double(self.double(x))

    watch(EVERYTHING)
    vm = machine(fused(export(Outer())))
    for _ in range(2):
        assert_close(vm["forward"](*tensors(X)).numpy(), X * 4)
    dumps = watch.dumps()
    assert [(row["step"], row["call"]) for row in dumps] == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert_close(dumps[1]["value"], X * 4)


@pytest.mark.parametrize(("source", "steps"), [("auto", [1, 3]), ("decode", [0, 1])])
def test_each_function_counts_a_step_unless_one_is_named(watch, source, steps):
    class TwoPhases(nn.Module):
        def prefill(self, x):
            return x + 1

        def decode(self, x):
            return adapters.inspect(x * 2, "token")

    watch(f'{EVERYTHING}\n[step]\nsource = "{source}"')
    spec = {name: {"x": nn.spec.Tensor([3, 4], "float32")} for name in ("prefill", "decode")}
    vm = machine(TwoPhases().export_tvm(spec)[0])
    for name in ("prefill", "decode") * 2:
        vm[name](*tensors(X))
    assert watch.values("SELECT step FROM stats ORDER BY seq") == steps


def test_instrument_module_keeps_inspect_sites_and_can_be_repeated(watch):
    watch(EVERYTHING)
    vm = machine(instrument_module(instrument_module(export(inspected()))))
    assert_close(forward(vm), RESULT)
    sites = watch.values("SELECT site FROM stats ORDER BY seq")
    assert len(sites) == len(set(sites))
    assert sites.index("hidden") == sites.index("forward.relu") + 1


@pytest.mark.parametrize("way", ["packed", "bundled", "bound"])
def test_passes_may_change_how_the_parameters_arrive(watch, way):
    watch(EVERYTHING + '\nsteps = "1"')
    spec = {"x": nn.spec.Tensor([3, 4], "float32")}
    spec |= {"$": {"param_mode": "packed", "effect_mode": "none"}} if way == "packed" else {}
    mod, rest = inspected().export_tvm({"forward": spec})[0], [tensors(UP, DOWN)]
    if way == "bundled":
        mod = relax.transform.BundleModelParams()(mod)
    elif way == "bound":
        mod, rest = relax.transform.BindParams("forward", {"up.weight": UP})(mod), tensors(DOWN)
    vm = machine(fused(mod))
    for _ in range(2):
        assert_close(vm["forward"](*tensors(X), *rest).numpy(), RESULT)
    (dump,) = watch.dumps()
    assert_close(dump["value"], HIDDEN)


def test_an_edit_during_the_build_applies_to_the_first_call(watch):
    watch("")
    vm = machine(export(inspected()))
    watch.edit(EVERYTHING)
    forward(vm)
    assert watch.values("SELECT step, site FROM stats") == [(0, "hidden")]


def test_jit(watch):
    import torch

    model = inspected()
    model.up.weight.data, model.down.weight.data = UP, DOWN
    watch(EVERYTHING, model)
    jitted = model.jit({"forward": {"x": nn.spec.Tensor([3, 4], "float32")}})
    assert_close(jitted["forward"](torch.from_numpy(X)).numpy(), RESULT)
    assert_close(watch.dumps()[0]["value"], HIDDEN)


def test_a_saved_executable_runs_detached_and_is_probed_by_a_later_attach(watch, tmp_path):
    watch("")
    tvm.compile(export(inspected()), "llvm").export_library(path := str(tmp_path / "model.so"))
    adapters.detach()
    vm = relax.VirtualMachine(tvm.runtime.load_module(path), tvm.cpu())
    assert_close(forward(vm), RESULT)
    watch(EVERYTHING)  # a new runtime knows only what the executable tells it
    forward(vm)
    assert_close(watch.dumps()[0]["value"], HIDDEN)


def test_without_attach_or_inspect_an_export_is_unchanged(watch):
    plain = export(inspected())
    watch(EVERYTHING)
    tvm.ir.assert_structural_equal(export(Mlp()), plain)


@pytest.mark.parametrize("portable", ["0", "1"])
def test_tensors_of_the_runtime_in_every_dtype(watch, monkeypatch, portable):
    monkeypatch.setenv("DEBUG_AGENT_PORTABLE", portable)
    watch('[probe.all]\nmatch = "**"\nactions = ["checksum", "dump"]')
    dtypes = ["float16", "float64", "int8", "uint32", "int64", "bool", ml_dtypes.bfloat16]
    arrays = [(np.abs(X) * 9).astype(dtype) for dtype in dtypes]
    arrays += [np.array(np.nan, "float32"), np.empty((0, 2), "float32")]
    values = [*tensors(*arrays), tvm_ffi.from_dlpack(X.T)]
    adapters.inspect(tvm.runtime.convert(values), "values")
    adapters.note(size=tensors(np.float32(2.5))[0])
    for row, dump, array in zip(watch.stats(), watch.dumps(), [*arrays, X.T], strict=True):
        reference.assert_statistics(row, array)
        assert row["checksum"] == reference.checksum(array)
        assert (dump["value"].dtype, dump["value"].tobytes()) == (array.dtype, array.tobytes())
    assert watch.values("SELECT number FROM notes") == [2.5]
    assert ("waits for its device" in watch.status()["frameworks"]["tvm"]) == (portable == "1")


def test_a_packed_dtype_has_a_row_with_its_shape_alone(watch):
    watch(EVERYTHING)
    adapters.inspect(tvm.runtime.empty((4,), "float32x4"), "vectors")
    assert watch.values("SELECT dtype, shape, mean FROM stats") == [("float32x4", [4], None)]
    assert "not a dense array" in watch.probe("all")["note"]


def test_status_says_which_tensors_tvm_lacks(watch):
    watch('[probe.p]\nmatch = "**"\ntensors = ["output", "unit_peaks"]')
    adapters.inspect(tvm.runtime.tensor(X), "x")
    assert "no unit_peaks" in watch.status()["frameworks"]["tvm"]
