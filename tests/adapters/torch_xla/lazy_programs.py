"""Small models and measurements that the torch_xla tests share."""

import contextlib
import functools
import sys
import types

import torch
import torch_xla
from torch import nn
from torch_xla.core import xla_model
from torch_xla.debug import metrics

FOR_SHARDS = [
    "torch_xla._XLAC._get_xla_sharding_spec",
    "torch_xla._XLAC._xla_get_runtime_devices",
    "torch_xla._XLAC._get_local_shards",
    "torch_xla._XLAC._get_local_shard_replica_and_indices",
]
"""The private functions that only SPMD needs."""


def mlp(width=8):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, width), nn.ReLU(inplace=True), nn.Linear(width, 2))


def here(offset=0):
    """`file:line` of the caller, or of a line near it."""
    frame = sys._getframe(1)
    return f"{frame.f_code.co_filename}:{frame.f_lineno + offset}"


def _count(metric):
    return (metrics.metric_data(metric) or [0])[0]


@contextlib.contextmanager
def counted():
    """What torch_xla's runtime says it executed and compiled inside the block."""
    torch_xla.sync(wait=True)
    before, counts = (_count("ExecuteTime"), _count("CompileTime")), {}
    yield counts
    xla_model.wait_device_ops()
    counts["execution"] = _count("ExecuteTime") - before[0]
    counts["compilation"] = _count("CompileTime") - before[1]


@contextlib.contextmanager
def _replaced(name, replacement):
    """Only for a block, such as `attach`: in this version, torch_xla itself needs the real one."""
    package, *path, last = name.split(".")
    owner = functools.reduce(getattr, path, sys.modules[package])
    # A method of a native class cannot be replaced, so the class is.
    if isinstance(owner, type) and owner.__module__ == "torch._C":
        with _replaced(name.rpartition(".")[0], types.SimpleNamespace(**{last: replacement})):
            yield
        return
    real = getattr(owner, last)
    setattr(owner, last, replacement)
    try:
        yield
    finally:
        setattr(owner, last, real)


def removed(name):
    return _replaced(name, None)


def changed(name):
    return _replaced(name, lambda *_, new_argument: None)
