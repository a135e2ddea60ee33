"""The kernel's values against NumPy, and that it compiles for real GPUs."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from triton.runtime.interpreter import interpreter_builder

from debug_agent.adapters.torch.cuda import launches, memory, sources
from debug_agent.adapters.torch.measure.tensors import as_array
from debug_agent.protos.summary import FIGURES, Summary
from tests.harness import ROOT
from tests.reference import assert_statistics, checksum

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")

TILE = 8192
BYTE_VALUES = sources.byte_values()
SCRATCH = torch.zeros(memory.SCRATCH_WORDS, dtype=torch.int64)  # shared: each launch must clean it
ROWS = torch.zeros(4, memory.ROW_WORDS, dtype=torch.int64)
AT = launches.Addresses(BYTE_VALUES.data_ptr(), SCRATCH.data_ptr(), ROWS.data_ptr())


def row_at(position):
    summary = Summary.unpack(ROWS[position, : memory.SUMMARY_WORDS].numpy().tobytes())._asdict()
    return summary | {name: None for name in FIGURES if np.isnan(summary[name])}


def check(tensor, with_checksum=True):
    source = sources.Source.of(tensor, with_checksum)
    launches.measure(source, AT, 0, 1, with_checksum, False, None)
    row = row_at(0)
    assert_statistics(row, tensor.double().numpy())
    if with_checksum:
        assert f"{row['checksum']:08x}" == checksum(as_array(tensor.contiguous()))


@pytest.mark.parametrize("dtype", sources.ELEMENTS, ids=str)
def test_every_dtype_with_ordinary_values_and_with_any_bits(dtype):
    chance = torch.Generator().manual_seed(0)
    values = torch.randn(TILE + 77, generator=chance) * 30
    check((values if dtype.is_signed else values.abs()).to(dtype))
    bits = torch.randint(256, [700 * dtype.itemsize], generator=chance, dtype=torch.uint8)
    check((bits % 2 if dtype is torch.bool else bits).view(dtype))


@settings(max_examples=25)
@given(
    numel=st.sampled_from([1, 511, TILE - 1, TILE, 3 * TILE, 3 * TILE + 1]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    centre=st.sampled_from([0, 1, -3, 1e4]),
    scale=st.sampled_from([0, 1e-42, 1e-25, 1e-3, 1, 1e25, 1e37]),
    odd=st.lists(st.sampled_from([np.nan, np.inf, -np.inf, 0.0, 1e30]), max_size=3),
    seed=st.integers(0, 99),
)
def test_values_of_any_size_and_spread(numel, dtype, centre, scale, odd, seed):
    chance = np.random.default_rng(seed)
    values = centre + scale * chance.standard_normal(numel)
    values[chance.integers(numel, size=len(odd))] = odd
    check(torch.tensor(values).to(dtype), with_checksum=bool(seed % 2))


@settings(max_examples=20)
@given(
    order=st.permutations(range(4)),
    steps=st.lists(st.integers(1, 2), min_size=4, max_size=4),
    start=st.integers(0, 1),
    copies=st.integers(1, 2),
    with_checksum=st.booleans(),
)
def test_any_strides(order, steps, start, copies, with_checksum):
    whole = torch.randn(6, 11, 14, 10, generator=torch.Generator().manual_seed(0))
    view = whole[tuple(slice(start, None, step) for step in steps)].permute(order)
    check(view.expand(copies, *view.shape), with_checksum)


def test_offsets_past_32_bits():
    far = torch.empty(2**32 + 3, dtype=torch.int8)[
        :: 2**31 + 1
    ]  # pages that nobody touches are free
    check(far.copy_(torch.tensor([3, -7, 5])))


def test_the_last_elements_and_the_counts_of_a_tensor_past_32_bits(monkeypatch):
    """Only the last block really runs; the others' results are put where they would leave them."""
    whole = torch.empty(2**32 + 5, dtype=torch.int8)
    whole[-5:] = torch.tensor([1, 2, 3, 4, 5])
    others = launches.programs(len(whole), launches.TILES_ALONE) - 1
    parts = SCRATCH[memory.PARTS_AT :].view(-1, memory.PART_WORDS)
    parts[:others] = 0
    parts[:others, 0] = parts[:others, 2] = torch.tensor([2**32] + [0] * (others - 1))
    SCRATCH[2] = others

    select, dimensions = interpreter_builder.set_grid_idx, interpreter_builder.set_grid_dim
    monkeypatch.setattr(
        interpreter_builder, "set_grid_dim", lambda *_: dimensions(others + 1, 1, 1)
    )
    monkeypatch.setattr(interpreter_builder, "set_grid_idx", lambda *_: select(others, 0, 0))
    monkeypatch.setattr(launches, "programs", lambda *_: 1)
    launches.measure(sources.Source.of(whole, False), AT, 0, 1, False, False, None)
    row = row_at(0)
    assert [row[key] for key in ("numel", "zeros", "inf", "max")] == [2**32 + 5, 2**32, 0, 5]
    assert (row["mean"], row["l2"]) == pytest.approx((15 / (2**32 + 5), 55**0.5))


def test_many_tensors_in_one_launch():
    chance = torch.Generator().manual_seed(0)
    tensors = [torch.randn(size, generator=chance) for size in (3, 17 * TILE + 5, TILE)]
    tensors[0][1] = torch.nan
    table = launches.table_of([(sources.Source.of(t, True), True, None) for t in tensors])
    launches.measure_many(table, int(table[0, -1]), torch.float32, AT, 1, 1, (0, 0))
    for position, tensor in enumerate(tensors, 1):
        assert_statistics(row := row_at(position), tensor.numpy())
        assert f"{row['checksum']:08x}" == checksum(tensor.numpy())


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100", "gfx942"])
def test_it_compiles_for(target, monkeypatch, tmp_path):
    monkeypatch.delenv("TRITON_INTERPRET")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    command = [sys.executable, "-m", "tests.adapters.triton.compile", target]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-3000:]
