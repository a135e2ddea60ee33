"""Probes on lazy tensors, with PJRT_DEVICE=CPU."""

import copy

import numpy as np
import pytest
import torch
import torch_xla
from torch_xla import runtime as xla_runtime
from torch_xla.core import xla_model
from torch_xla.debug import metrics

from debug_agent import adapters
from tests.adapters.torch_xla.lazy_programs import counted, mlp
from tests.reference import assert_histogram, assert_statistics, checksum

PROBE = '[probe.p]\nmatch = "**"\nactions = ["stats", "dump"]\ntensors = ["output", "grad"]'


def train(model, steps):
    """The number of graphs that each step executed, and compiled."""
    optimizer, counts = torch.optim.SGD(model.parameters(), lr=0.1), []
    torch_xla.sync(wait=True)
    for _ in range(steps):
        metrics.clear_all()
        loss = model(torch.ones(3, 4).to("xla")).square().mean()
        loss.backward()
        adapters.note(loss=loss)
        optimizer.step()
        optimizer.zero_grad()
        del loss
        torch_xla.sync(wait=True)
        assert adapters.flush()
        counts.append(
            (metrics.metric_data("ExecuteTime")[0], metrics.counter_value("UncachedCompile") or 0)
        )
    return counts


def test_histograms_of_floats_and_integers(watch):
    watch('[probe.p]\nmatch = "x"\nactions = ["histogram"]')
    values = torch.tensor([0, 1, -1, 1.5, -4, 1e-30, 1e300, torch.nan, torch.inf], dtype=float)
    tensors = [values, values.float().view(3, 3), torch.arange(-2, 515), torch.tensor(True)]
    for tensor in tensors:
        adapters.inspect(tensor.to("xla"), "x")
    torch_xla.sync(wait=True)
    for row, tensor in zip(watch.rows("FROM histograms ORDER BY seq"), tensors, strict=True):
        assert_histogram(row, tensor.numpy())


def test_probes_add_no_execution_and_an_edit_costs_one_compile(watch):
    watch("", model := mlp().to("xla"))
    before = train(model, 3)
    watch.edit(PROBE)
    after = train(model, 4)
    assert {executions for executions, _ in before + after} == {1}
    assert [compiles for _, compiles in after] == [1, 0, 0, 0]
    assert watch.values("SELECT DISTINCT step FROM stats ORDER BY 1") == [3, 4, 5, 6]
    assert watch.values("SELECT count(*) FROM notes WHERE key = 'loss'") == [7]
    assert "has cost 1 compilation (" in watch.status()["frameworks"]["torch_xla"]
    watch.edit("")
    assert train(model, 3) == [(1, 0)] * 3
    assert "has cost 1 compilation (" in watch.status()["frameworks"]["torch_xla"]


def test_results_match_eager_pytorch(watch):
    eager, x = mlp(), torch.randn(3, 4)
    model = copy.deepcopy(eager).to("xla")
    hidden = eager[0](x)
    hidden.retain_grad()
    eager[2](hidden.relu()).sum().backward()
    watch(PROBE, model)
    model(x.to("xla")).sum().backward()
    torch_xla.sync()
    rows, dumps = watch.stats("site = '0'"), watch.dumps("site = '0'")
    for row, dump, expected in zip(rows, dumps, [hidden, hidden.grad], strict=True):
        np.testing.assert_allclose(dump["value"], expected.detach(), atol=1e-6)
        assert_statistics(row, dump["value"])


def test_unclipped_grad_and_peaks_add_no_execution_and_status_says_attention_is_unseen(watch):
    eager, x = mlp().double(), torch.ones(3, 4, dtype=torch.float64)
    eager(x).square().mean().backward()
    model = mlp().to("xla")
    model.load_state_dict(eager.state_dict())
    kinds = '"unclipped_grad", "unit_peaks", "attention_logits"'
    watch(PROBE.replace('"output", "grad"', kinds), model)
    assert [executions for executions, _ in train(model, 2)] == [1, 1]
    peaks, gradient = watch.dumps("site = '0' AND step = 0 AND path != 'bias'")
    np.testing.assert_allclose(peaks["value"], eager[0](x).detach().abs().amax(0), atol=1e-6)
    np.testing.assert_allclose(gradient["value"], eager[0].weight.grad, atol=1e-6)
    assert watch.probe("p")["note"] == "attention_logits is not measured on torch_xla"


def test_every_dtype_and_shape_is_measured_in_the_graph(watch):
    x = torch.tensor([[0.0, 100, -7.5], [torch.nan, torch.inf, 2]])
    floats = "float64", "float32", "bfloat16", "float16", "float8_e5m2"
    tensors = {name: x.to(getattr(torch, name)) for name in floats}
    for name in "int64", "int32", "int16", "int8", "uint8", "bool":
        tensors[name] = x.nan_to_num(0, 0).int().to(getattr(torch, name))
    tensors |= {"scalar": torch.tensor(3.5), "nan": torch.full([3], torch.nan)}
    tensors |= {"huge": torch.tensor([3e38, -1e38, 2e38]), "offset": torch.randn(50, 60) + 1e4}
    watch('[probe.p]\nmatch = "**"\nactions = ["checksum", "dump"]')
    with counted() as counts:
        for name, tensor in tensors.items():
            adapters.inspect(tensor.to("xla"), name)
        torch_xla.sync()
        rows, dumps = watch.stats(), watch.dumps()
    assert counts["execution"] == 1
    for tensor, row, dump in zip(tensors.values(), rows, dumps, strict=True):
        assert_statistics(row, tensor.double().numpy())
        assert dump["value"].tobytes() == tensor.reshape(-1).view(torch.uint8).numpy().tobytes()
        assert row["checksum"] == checksum(dump["value"]), row["site"]


def test_b6_odd_tensors(watch):
    watch(PROBE)
    x = torch.arange(12.0).reshape(3, 4)
    adapters.inspect(x.to("xla").t()[::2], "strided")
    adapters.inspect(torch.empty(0, 3).to("xla"), "empty")
    adapters.inspect(torch.complex(x, x).to("xla") * 2, "complex")
    torch_xla.sync()
    strided, empty, complex_ = watch.stats()
    assert_statistics(strided, x.t()[::2])
    assert (empty["numel"], complex_["numel"], complex_["mean"]) == (0, 12, None)
    dumps = [dump["value"] for dump in watch.dumps()]
    for dump, expected in zip(dumps, [x.t()[::2], np.empty((0, 3)), x * (2 + 2j)], strict=True):
        np.testing.assert_array_equal(dump, expected)


def test_every_action_and_kind_matches_the_run_on_the_cpu(watch, capsys):
    config = """
        [probe.p]
        match = "0"
        actions = ["name", "trace", "stats", "checksum", "dump", "print", "call"]
        tensors = ["input", "output", "grad", "weight", "weight_grad", "optimizer_state"]
        callback = "keep"
        [probe.ops]
        match = "2"
        op = "aten.addmm"
    """

    def run(device):
        model, records = mlp().to(device), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        adapters.register_callback("keep", records.append)
        watch(config, model)
        with counted() as counts:
            for _ in range(2):
                model(torch.arange(12.0).reshape(3, 4).to(device) / 10).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
                torch_xla.sync()
            rows = watch.stats()
        assert len(records) == len(watch.dumps()) == capsys.readouterr().out.count(" mean=") == 18
        assert watch.values("SELECT count(*) FROM spans") == [2]
        return rows, counts["execution"]

    (expected, _), (rows, executions) = run("cpu"), run("xla")
    assert executions == 2
    for row, other in zip(rows, expected, strict=True):
        for key in "step", "site", "tensor", "path", "phase", "shape", "zeros":
            assert row[key] == other[key]
        for key in "min", "max", "mean", "std", "l2":
            assert row[key] == pytest.approx(other[key], abs=1e-5)


def test_a_callback_gets_extras(watch):
    records = []
    adapters.register_callback("keep", records.append)
    watch('[probe.p]\nmatch = "x"\nactions = ["call"]\ncallback = "keep"')
    x = torch.ones(2).to("xla")
    adapters.inspect(x * 2, "x", x * 3, torch.tensor(4), "text")
    torch_xla.sync()
    assert adapters.flush()
    ((value, (lazy, eager, text)),) = [(record.value, record.extras) for record in records]
    assert (value.tolist(), lazy.tolist(), eager, text) == ([2, 2], [3, 3], 4, "text")


@pytest.mark.parametrize("read", [torch.Tensor.cpu, lambda y: y.sum().item()], ids=["cpu", "item"])
def test_results_ride_with_a_read_where_no_sync_has_work(watch, read):
    watch(PROBE, model := mlp().to("xla"))
    with counted() as counts, torch.no_grad():
        for _ in range(3):
            read(model(torch.ones(4).to("xla")))
            torch_xla.sync()
        assert [row["step"] for row in watch.stats("site = '0'")] == [0, 1, 2]
    assert counts["execution"] == 3


def test_a_read_in_training_leaves_results_with_the_steps_graph(watch):
    watch(PROBE, model := mlp(9).to("xla"))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with counted() as counts:
        for step in range(4):
            loss = model(torch.ones(4).to("xla")).sum()
            if step % 2:
                loss.item()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            torch_xla.sync()
    assert counts == {"execution": 6, "compilation": 2}
    assert len(watch.stats("site = '0'")) == 8


def test_a_note_after_the_sync_gives_the_next_one_nothing_to_run(watch):
    watch("")
    total = torch.zeros(()).to("xla")
    with counted() as counts:
        for _ in range(3):
            total += 2
            torch_xla.sync()
            adapters.note(total=total)
            torch_xla.sync()
        assert watch.values("SELECT number FROM notes ORDER BY seq") == [2, 4, 6]
    assert counts["execution"] == 3


def test_what_a_step_closure_inspects_waits_for_the_next_graph(watch):
    watch(PROBE)
    x = torch.ones(2).to("xla")
    with counted() as counts:
        for _ in range(2):
            x = adapters.inspect(x * 2, "early")
            xla_model.add_step_closure(lambda x: adapters.inspect(x + 1, "late"), [x])
            torch_xla.sync()
        assert [(row["site"], row["max"]) for row in watch.stats()] == [
            ("early", 2),
            ("late", 3),
            ("early", 4),
        ]
    assert counts["execution"] == 2


def test_saving_before_the_sync_leaves_no_result_without_its_inputs(watch, tmp_path):
    model = mlp().to("xla")
    watch('[probe.p]\nmatch = "0"\ntensors = ["weight", "output"]', model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        model(torch.ones(4).to("xla")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        xla_model.save(list(model.parameters()), tmp_path / "weights")
        torch_xla.sync()
    rows = watch.stats("path = 'weight'")
    assert len(rows) == 2
    assert_statistics(rows[0], mlp()[0].weight.detach())


def test_probes_leave_losses_and_random_numbers_alone(watch):
    def losses():
        torch_xla.manual_seed(1)
        model = torch.nn.Sequential(mlp(), torch.nn.Dropout()).to("xla")
        found = []
        for _ in range(2):
            found.append(model(torch.ones(16, 4).to("xla")).detach())
            torch_xla.sync()
        return torch.stack([output.cpu() for output in found])

    expected = losses()
    watch(PROBE)
    assert torch.equal(losses(), expected)
    assert watch.stats()


def test_eager_mode_needs_no_sync(watch):
    watch(PROBE)
    torch_xla.experimental.eager_mode(True)
    try:
        adapters.inspect(torch.ones(2).to("xla") * 5, "x")
        assert [row["mean"] for row in watch.stats()] == [5]
    finally:
        torch_xla.experimental.eager_mode(False)


def test_graphs_that_set_a_model_up_are_no_steps(watch):
    watch(PROBE)
    model = mlp(10).to("xla")
    torch.nn.init.normal_(model[0].weight)
    torch_xla.sync()
    train(model, 2)
    assert watch.values("SELECT DISTINCT step FROM stats ORDER BY 1") == [0, 1]


@pytest.mark.parametrize(
    ("processes", "devices", "rank"), [(1, 1, 7), (4, 1, 3), (4, 2, 1)], ids=str
)
def test_c9_a_runtime_of_several_processes_gives_the_rank(
    watch, monkeypatch, processes, devices, rank
):
    """PJRT's CPU client has one process, so the runtime's answers are substituted."""
    monkeypatch.setenv("RANK", "7")
    monkeypatch.setattr(xla_runtime, "process_count", lambda: processes)
    monkeypatch.setattr(xla_runtime, "addressable_device_count", lambda: devices)
    monkeypatch.setattr(xla_runtime, "process_index", lambda: 1)
    monkeypatch.setattr(xla_runtime, "global_ordinal", lambda: 3)
    watch("")
    assert watch.status()["rank"] == rank


def test_syncs_count_steps_where_there_is_no_optimizer(watch):
    watch(PROBE, model := mlp().to("xla"))
    for _ in range(3):
        with torch.no_grad():
            model(torch.ones(4).to("xla")), model(torch.ones(4).to("xla"))
        torch_xla.sync()
    assert [(r["step"], r["call"]) for r in watch.stats("site = '2'")] == [
        (step, call) for step in range(3) for call in range(2)
    ]
    assert watch.status()["step_source"] == "sync"


def test_tensors_that_are_never_synced_are_counted_as_dropped(watch):
    watch(PROBE)
    adapters.inspect(torch.ones(2).to("xla") * 2, "x")
    metrics.clear_all()
    adapters.detach()
    assert metrics.metric_data("ExecuteTime") is None
    dropped = watch.values("SELECT cause, count FROM events WHERE kind = 'dropped' ORDER BY 1")
    assert dropped == [("dumps", 1), ("stats", 1)]


def test_status_warns_of_a_graph_that_measures_many_tensors(watch):
    watch('[probe.p]\nmatch = "x"')
    adapters.inspect([torch.ones(2).to("xla") * 2] * 160, "x")
    assert "may take minutes to compile" in str(watch.status()["problems"])
