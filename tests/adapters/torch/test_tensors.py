"""Odd tensors (B6) and odd names (B15), by the kernel and by the path for accelerators."""

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from debug_agent import adapters
from debug_agent.adapters.torch.measure.device import DeviceQueue
from tests.reference import assert_statistics, checksum

ALL = '[probe.p]\nmatch = "**"\nactions = ["checksum", "dump"]'

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True, params=["kernel", "portable"])
def path(request, monkeypatch):
    monkeypatch.setenv("DEBUG_AGENT_PORTABLE", str(request.param == "portable"))
    monkeypatch.setattr(DeviceQueue, "part_size", 1000)


def dense_tensors():
    torch.manual_seed(0)
    x = torch.randn(50, 60)
    spoilt = x.clone()
    spoilt[0, :4] = torch.tensor([torch.nan, torch.inf, -torch.inf, 0])
    floats = ("float64", "float32", "float16", "bfloat16", "float8_e5m2", "float8_e4m3fnuz")
    integers = ("int64", "int32", "int16", "int8", "uint8")
    return {
        **{name: spoilt.to(getattr(torch, name)) for name in floats},
        **{name: (x * 20).abs().to(getattr(torch, name)) for name in integers},
        "float8_e4m3fn": x.to(torch.float8_e4m3fn),
        "bool": x > 0,
        "empty": torch.zeros(0, 3),
        "scalar": torch.tensor(2.5),
        "strided": x[::2, 1::3],
        "transposed": x.T,
        "expanded": x[0, :1].expand(7, 7),
        "negated": torch.complex(x, x).conj().imag,
        "all nan": torch.full([5], torch.nan),
        "far from zero": x + 1e6,
        "huge": x.clamp(-1, 1) * torch.finfo().max,
        "huge doubles": x.double().clamp(-1, 1) * 1e306,
        "tiny": x * 1e-30,
    }


def test_b6_dense_tensors(watch):
    watch(ALL)
    tensors = dense_tensors()
    for name, tensor in tensors.items():
        assert adapters.inspect(tensor, name) is tensor
    for row, dump, tensor in zip(watch.stats(), watch.dumps(), tensors.values(), strict=True):
        assert (row["dtype"], row["shape"]) == (str(tensor.dtype)[6:], list(tensor.shape))
        assert_statistics(row, tensor.resolve_neg().double().numpy())
        raw = tensor.resolve_neg().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
        assert (dump["value"].tobytes(), dump["value"].shape) == (raw, tuple(tensor.shape))
        assert dump["value"].dtype.name == row["dtype"]
        assert row["checksum"] == checksum(dump["value"])


def test_b6_tensors_without_plain_values_get_shape_and_dtype(watch):
    watch(ALL)
    tensors = {
        "complex": torch.full([2, 3], 1 + 2j),
        "sparse": torch.eye(2, 3).to_sparse(),
        "csr": torch.eye(2, 3).to_sparse_csr(),
        "meta": torch.empty(2, 3, device="meta"),
        "quantized": torch.quantize_per_tensor(torch.ones(2, 3), 0.1, 0, torch.qint8),
        "mkldnn": torch.ones(2, 3).to_mkldnn(),
    }
    adapters.inspect(tensors, "odd")
    adapters.inspect(torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), "ragged")
    assert [(r["path"], r["shape"], r["mean"], r["nan"]) for r in watch.stats()] == [
        *((name, [2, 3], None, None) for name in tensors),
        ("", [2, -1], None, None),
    ]
    (dump,) = watch.dumps()
    np.testing.assert_array_equal(dump["value"], tensors["complex"])
    assert watch.probe("p")["dropped"] == 6


def test_a_dump_is_a_copy_that_safetensors_reads(watch):
    watch(ALL)
    x = torch.arange(6, dtype=torch.bfloat16).reshape(2, 3)
    adapters.inspect(x, "x").add_(1)
    (dump,) = watch.dumps()
    assert torch.equal(load_file(Path(watch.agent.url, dump["file"]))["value"], x - 1)


def test_b15_names_stay_text_and_dumps_stay_apart(watch):
    names = ["a/b", "../../escape", 'it\'s "quoted"; --', "🔥", "x" * 500, "A/B", "a\nb", "a/b"]
    watch(ALL + '\n[probe.again]\nmatch = "**"\nactions = "dump"', run="../run's [*]/🔥")
    for number, name in enumerate(names):
        adapters.inspect(torch.tensor(number), name)
    dumps = watch.dumps("attempt = (SELECT max(attempt) FROM dumps)")
    assert [(d["site"], d["value"].item()) for d in dumps] == [(n, i) for i, n in enumerate(names)]
    assert len({d["id"] for d in dumps}) == len({d["file"].lower() for d in dumps}) == len(names)
    store = Path(watch.agent.url).resolve()
    assert all((store / dump["file"]).resolve().is_relative_to(store) for dump in dumps)
