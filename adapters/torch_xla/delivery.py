"""Brings computed results to the host. It runs no graph."""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from numpy.typing import NDArray
from torch import Tensor
from torch_xla import runtime as xla_runtime

from debug_agent.adapters.torch.compat import unobserved
from debug_agent.adapters.torch.measure.tensors import as_array
from debug_agent.adapters.torch_xla import compat, spmd

SPANS_HOSTS = "its tensor is spread over hosts; give it an even mark_sharding to get its shards"
FAILED = "its graph failed, or its results could not be read"


class Source(NamedTuple):
    """A tensor to be read, or a part of one."""

    tensor: Tensor
    box: spmd.Box = ()
    flat: bool = False


class PendingRead(NamedTuple):
    sources: list[Source]
    arrived: Callable[[list[NDArray[Any]]], None]
    lost: Callable[[str], None]
    is_held: bool = False
    """True if the tensors are only computed; `read_now` copies them later if they are wanted."""

    def lazy(self) -> list[Tensor]:
        return [source.tensor for source in self.sources if compat.is_lazy(source.tensor)]


def lazy_tensors(reads: list[PendingRead]) -> list[Tensor]:
    return list({id(t): t for pending_read in reads for t in pending_read.lazy()}.values())


def deliver(reads: list[PendingRead]) -> None:
    left = deque(pending_read for pending_read in reads if not pending_read.is_held)
    try:
        with unobserved():
            on_host = _fetch(lazy_tensors(list(left)))
            while left:
                parts = [_part(source, on_host) for source in left[0].sources]
                pending_read = left.popleft()
                if any(part is None for part in parts):
                    pending_read.lost(SPANS_HOSTS)
                else:
                    pending_read.arrived([as_array(part) for part in parts if part is not None])
    finally:
        for pending_read in left:
            pending_read.lost(FAILED)


def read_now(source: Source) -> NDArray[Any]:
    with unobserved():
        if compat.are_pending([source.tensor])[0]:
            raise RuntimeError("a held tensor cannot be dumped: no graph has computed it yet")
        if (part := _part(source, _fetch([source.tensor]))) is None:
            raise RuntimeError(f"a held tensor cannot be dumped: {SPANS_HOSTS}")
        return as_array(part)


def _fetch(tensors: list[Tensor]) -> dict[int, Tensor | spmd.LocalShards]:
    on_host: dict[int, Tensor | spmd.LocalShards] = {}
    if xla_runtime.is_spmd():
        compat.wait_for_device("")
        on_host = {id(t): spmd.LocalShards(t) for t in tensors if spmd.is_sharded(t)}
    whole = [tensor for tensor in tensors if id(tensor) not in on_host]
    on_host.update(zip(map(id, whole), compat.to_host(whole), strict=True))
    return on_host


def _part(source: Source, on_host: dict[int, Tensor | spmd.LocalShards]) -> Tensor | None:
    copy = on_host.get(id(source.tensor), source.tensor)
    part = copy.read(source.box) if isinstance(copy, spmd.LocalShards) else copy[source.box]
    if part is None:
        return None
    return part.reshape(-1) if source.flat else part.contiguous()
