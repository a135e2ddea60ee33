"""Tells a listener before and after each call by which torch_xla may run or compile a graph.

torch_xla has no hook for that. A few of its bindings get stand-ins, and so do the kernels that
bring a tensor to the host, which every early read and CPU fallback ends in, on whichever thread.
Nothing here is on the path of an ordinary op.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from debug_agent.adapters.core.guard import Guard
from debug_agent.adapters.torch.compat import unobserved
from debug_agent.adapters.torch_xla import compat

Call = Literal["sync", "sync tensors", "read", "fallback", "warm up", "run cached", "run stablehlo"]


@dataclass
class Launch:
    call: Call
    tensors: list[Tensor] = field(default_factory=list)
    """What the program asks for. A sync is for every live tensor; a cached graph has inputs."""
    graph: bytes = b""
    """The hash of a cached graph."""
    results: list[Tensor] = field(default_factory=list)
    """The listener's tensors, to be computed by the same graph and left on the device."""
    marks: list[Tensor] = field(default_factory=list)
    """Likewise, but they only need to be part of the graph."""
    afterwards: list[Callable[[], None]] = field(default_factory=list)


class Listener(Protocol):
    def before(self, launch: Launch) -> None: ...

    def pending_ops_discarded(self) -> None: ...

    def counters_set(self, change: Callable[[], None]) -> None: ...


class Launches:
    def __init__(self, listener: Listener, guard: Guard) -> None:
        self._listener: Listener | None = listener
        self._guard = guard
        self._process = os.getpid()
        self._kernels: torch.library.Library | None = None
        self._replaced: dict[str, tuple[Any, Any]] = {}
        stand_ins: dict[str, Callable[..., Any]] = {
            "_xla_sync_multi": self._sync_tensors,
            "_xla_get_cpu_tensors": partial(self._read_many, "read"),
            "_xla_warm_up_cache": self._warm_up,
            "_run_cached_graph": self._run_cached,
            "_run_stablehlo": self._run_stablehlo,
            "_clear_pending_irs": self._discard,
            "_clear_xla_counters": self._set_counters,
            "_xla_increment_counter": self._set_counters,
        }
        for name, stand_in in stand_ins.items():
            self._replace(name, lambda usual, f=stand_in: torch.compiler.disable(partial(f, usual)))
        self._replace("_xla_step_marker", partial(_Announced, torch.compiler.disable(self._sync)))

    def watch_reads(self) -> None:
        """From now until `close`: registering a kernel is not safe beside running threads' ops."""
        if self._kernels is None and self._listener is not None:
            self._kernels = torch.library.Library("aten", "IMPL")
            compat.override_kernel(self._kernels, "_to_cpu", self._fall_back)
            compat.override_kernel(self._kernels, "_to_copy", self._convert)
            compat.override_kernel(self._kernels, "copy_", self._copy)

    def close(self) -> None:
        self._listener = None
        for name, (usual, ours) in self._replaced.items():
            if getattr(compat.bindings, name) is ours:
                setattr(compat.bindings, name, usual)
        if self._kernels is not None and os.getpid() == self._process:  # it takes a lock
            compat.restore_kernels(self._kernels)

    def _replace(self, name: str, make: Callable[..., Any]) -> None:
        usual = getattr(compat.bindings, name)
        self._replaced[name] = usual, make(usual)
        setattr(compat.bindings, name, self._replaced[name][1])

    def _begin(self, launch: Launch) -> None:
        with self._guard:
            if self._listener is not None:
                self._listener.before(launch)

    def _end(self, launch: Launch) -> None:
        # A cycle through the launch would keep its tensors live, and so in the next graph.
        actions, launch.afterwards = launch.afterwards, []
        for action in actions:
            with self._guard:
                action()

    @contextmanager
    def _around(self, launch: Launch) -> Iterator[Launch]:
        self._begin(launch)
        try:
            yield launch
        finally:
            self._end(launch)

    def _sync(self) -> None:
        with self._guard:
            self._begin(launch := Launch("sync"))
            compat.run_first_after_sync(torch.compiler.disable(lambda: self._end(launch)))

    def _sync_tensors(self, usual: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        with self._around(Launch("sync tensors", list(tensors))) as launch:
            return usual([*launch.tensors, *launch.results, *launch.marks], *args, **kwargs)

    def _fall_back(self, usual: Any, tensors: Any) -> Any:
        lazy = next(filter(compat.is_lazy, tensors), None)
        return self._read_many("fallback", usual, [_as_tensor(t, lazy) for t in tensors])

    def _read_many(self, call: Call, usual: Any, tensors: Any) -> Any:
        tensors = list(tensors)
        lazy = [tensor for tensor in tensors if compat.is_lazy(tensor)]
        with self._around(Launch(call, lazy)) as launch:
            if launch.results:
                compat.compute([*lazy, *launch.results, *launch.marks])
            return usual([*tensors, *launch.marks])[: len(tensors)]

    def _convert(self, usual: Any, tensor: Tensor, **options: Any) -> Any:
        device = options.get("device")
        if device is None or device.type == "xla" or not compat.is_lazy(tensor):
            return usual(_as_tensor(tensor), **options)
        return self._read(tensor, lambda: usual(tensor, **options))

    def _copy(self, usual: Any, target: Tensor, source: Tensor, *args: Any) -> Any:
        if compat.is_lazy(target):
            return usual(target, _as_tensor(source), *args)
        return self._read(source, lambda: usual(target, source, *args))

    def _read(self, tensor: Tensor, read: Callable[[], Any]) -> Any:
        with self._around(Launch("read", [tensor])) as launch:
            if launch.results or launch.marks:
                compat.compute([tensor, *launch.results, *launch.marks])
            return read()

    def _warm_up(self, usual: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        with self._around(Launch("warm up", list(tensors))):
            return usual(tensors, *args, **kwargs)

    def _run_cached(self, usual: Any, graph: bytes, inputs: Any) -> Any:
        with self._around(Launch("run cached", list(inputs), graph)) as launch:
            if launch.results:
                compat.compute(launch.results)
            return usual(graph, inputs)

    def _run_stablehlo(self, usual: Any, *args: Any) -> Any:
        with self._around(Launch("run stablehlo")):
            return usual(*args)

    def _discard(self, usual: Any, *args: Any) -> Any:
        with self._guard:
            if self._listener is not None:
                self._listener.pending_ops_discarded()
        return usual(*args)

    def _set_counters(self, usual: Any, *args: Any) -> None:
        """Dynamo's bridge, for one, clears the counters and then adds to some of them."""
        if self._listener is None:
            usual(*args)
        else:
            self._listener.counters_set(partial(usual, *args))


def _as_tensor(value: Any, other: Tensor | None = None) -> Any:
    """A number that an op took as a tensor reaches a Python kernel as a number again.

    As an operand beside `other`, it must not widen the result, as a float64 tensor could.
    """
    if not isinstance(value, int | float | complex):
        return value
    widest = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
    with unobserved():
        exact = torch.tensor(value, dtype=widest[type(value)], device="cpu")
        return exact if other is None else exact.to(torch.result_type(other, value))


class _Announced:
    """Calls `announce`, and then the function with no frame of ours on the stack.

    torch_xla's own PT_XLA_DEBUG report tells a sync's cause by the two innermost Python frames.
    """

    def __init__(self, announce: Callable[[], None], function: Callable[..., Any]) -> None:
        self._announce = announce
        self._function = function

    @property
    def __call__(self) -> Callable[..., Any]:
        self._announce()
        return self._function
