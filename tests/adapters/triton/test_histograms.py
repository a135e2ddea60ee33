"""Histograms by the Triton kernel, in eager mode and in CUDA graphs, on the simulated GPU."""

import numpy as np
import pytest
import torch
from torch import nn

from debug_agent import adapters
from debug_agent.adapters.sdk import current_adapter
from debug_agent.adapters.torch.cuda import memory, sources
from debug_agent.adapters.torch.measure.tensors import as_array
from tests.adapters.triton.test_graphs import FIRST, OFF, Job, new_model
from tests.reference import assert_histogram

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")

TILE = 8192
COUNTED = 'actions = ["histogram"]\n'
X = '[probe.p]\nmatch = "x"\n' + COUNTED


def histograms(watch):
    return watch.rows("FROM histograms ORDER BY seq")


def test_every_dtype_and_values_that_move_the_window(watch, gpu):
    watch(X)
    torch.manual_seed(0)
    rising = torch.randn(2 * TILE + 9) * torch.logspace(-44, 37, 2 * TILE + 9)
    tensors = [rising, rising.flip(0).bfloat16(), torch.randn(TILE).relu() + 1000]
    tensors += [torch.randint(-3, 520, [n], dtype=torch.int16) for n in (TILE, 700)]
    for dtype in sources.ELEMENTS:
        bits = torch.randint(256, [700 * dtype.itemsize], dtype=torch.uint8)
        tensors.append((bits % 2 if dtype is torch.bool else bits).view(dtype)[::2])
    for tensor in tensors:
        adapters.inspect(tensor, "x")
    for row, tensor in zip(histograms(watch), tensors, strict=True):
        assert_histogram(row, as_array(tensor.contiguous()))
    assert len(gpu.launches) == 1 + len(tensors)  # the first is the kernel's trial


def test_weights_share_a_launch_whether_or_not_they_are_counted(watch, gpu):
    weights = 'tensors = ["weight"]\n'
    config = f'[probe.all]\nmatch = "*"\n{weights}[probe.p]\nmatch = "1"\n{weights}{COUNTED}'
    watch(config, model := nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 9)))
    for _ in range(2):
        model(torch.ones(4))
        adapters.step()
    assert [row["site"] for row in histograms(watch)] == ["1"] * 4
    for row in histograms(watch):
        assert_histogram(row, getattr(model[1], row["path"]).detach().numpy())
    assert [name for name, _ in gpu.launches[1:]] == ["measure_many"] * 2


def test_a_full_ring_costs_only_histograms_and_its_rows_are_used_again(watch, gpu):
    watch(X)
    adapters.inspect(torch.ones(1), "x")
    assert len(histograms(watch)) == 1
    (ring,) = current_adapter("torch").measurer.rings._rings.values()
    own = ring.make_histograms()
    own.taken = own.sent = memory.HISTOGRAM_ROWS - 1  # as if that many were on their way
    own.arrived = 1
    for size in (2, 3, 4):
        adapters.inspect(torch.ones(size), "x")
    assert [row["counts"] for row in histograms(watch)] == [[1], [2], [3]]
    assert len(watch.stats()) == 4
    assert "no histogram" in watch.probe("p")["note"]


def test_an_edit_switches_histograms_on_in_a_graph(watch, gpu):
    watch(FIRST + COUNTED + "enabled = false", model := new_model())
    job = Job(gpu, model)
    job.replay()
    watch.edit(FIRST + COUNTED)
    job.replay(2)
    rows = histograms(watch)
    assert [row["step"] for row in rows] == [1, 1, 2, 2]
    for row in rows:
        assert_histogram(row, np.asarray(job.expected[row["step"]][row["tensor"]]))


def test_a_graph_that_was_captured_without_them_gives_statistics_and_says_so(watch, gpu):
    watch(OFF, model := new_model())
    job = Job(gpu, model)
    watch.edit(OFF + FIRST + COUNTED)
    job.replay()
    assert (len(watch.stats()), histograms(watch)) == (2, [])
    assert "captured before one was asked for" in watch.probe("p")["note"]
