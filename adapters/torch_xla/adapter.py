"""Adds lazy tensors, HLO names, explanations and `torch_xla.sync` to the PyTorch adapter."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

from torch import Tensor, nn
from torch_xla import runtime as xla_runtime

from debug_agent.adapters.core.adapter import Adapter
from debug_agent.adapters.core.identity import Placement
from debug_agent.adapters.core.runtime import Runtime
from debug_agent.adapters.core.sites import Site
from debug_agent.adapters.torch.adapter import TorchAdapter
from debug_agent.adapters.torch_xla import causes, compat, spmd
from debug_agent.adapters.torch_xla.costs import Costs
from debug_agent.adapters.torch_xla.delivery import lazy_tensors
from debug_agent.adapters.torch_xla.explain import Explanations
from debug_agent.adapters.torch_xla.launches import Launch, Launches
from debug_agent.adapters.torch_xla.lazy import DISCARDED, NEVER_SYNCED, LazyQueue
from debug_agent.adapters.torch_xla.names import Names
from debug_agent.protos.runs import LAUNCH_VARIABLE


class XlaAdapter(Adapter):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        torch_adapter = runtime.frameworks.require("torch")
        if not isinstance(torch_adapter, TorchAdapter):
            raise ImportError("another package has replaced the adapter for torch")
        self._names = Names(runtime.guard)
        self._costs = Costs(runtime)
        self._explanations = Explanations(runtime.explainer)
        self._has_sites = False
        """Whether a model or another site has run. Until then, graphs are the only sign of work."""
        self._counted_graphs = False
        self._launches = Launches(self, runtime.guard)
        self._queue = LazyQueue(runtime.reader, self._launches.watch_reads)
        torch_adapter.measurer.queues["xla"] = self._queue
        torch_adapter.first_run_listeners.append(self._first_run)
        self.rebind()
        if runtime.dormant and LAUNCH_VARIABLE in os.environ:
            self._launches.watch_reads()  # under `debug-agent run`, a read may be the first work

    def name(self, site: Site) -> AbstractContextManager[object] | None:
        if not compat.is_runtime_up():
            return None
        self._launches.watch_reads()
        return self._names.inside(site)

    def rebind(self) -> None:
        self._explanations.follow_plan()
        self._names.keep_all_sources(self.runtime.explainer.wants("compilation"))
        if self._explanations.on:
            self._launches.watch_reads()

    def begin_step(self) -> None:
        self.rebind()  # a `recompiles` rule may be due in some steps only

    def end_step(self) -> None:
        self._explanations.settle()

    def flush(self) -> None:
        self._queue.read_computed()
        self._explanations.settle()

    def finish(self) -> None:
        self._queue.send()
        self._queue.discard(NEVER_SYNCED)

    def remarks(self) -> list[str]:
        return self._costs.remarks()

    def placement(self) -> Placement | None:
        """A runtime of one process knows nothing of the others that a launcher may have started."""
        if not compat.is_runtime_up() or xla_runtime.process_count() == 1:
            return None
        by_process = xla_runtime.is_spmd() or xla_runtime.addressable_device_count() > 1
        rank = xla_runtime.process_index() if by_process else xla_runtime.global_ordinal()
        return Placement(rank, size=xla_runtime.process_count())

    def close(self) -> None:
        self._launches.close()
        self._names.keep_all_sources(False)

    def before(self, launch: Launch) -> None:
        """Has our results computed by the program's graph, and arranges for what follows it."""
        if launch.call == "read" and all(map(_is_ready, launch.tensors)):
            return
        is_sync = launch.call == "sync"
        if is_sync:
            self._names.leave_scope()
        self.runtime.wake()
        if self.runtime.closed:
            return
        device = _device_of(launch.tensors)
        if launch.call in ("sync", "sync tensors", "run cached"):
            self._queue.read_computed()
        runs = compat.count_pending(device) > 0 if is_sync else self._may_join(launch)
        switched = False
        if is_sync or (runs and self._must_join(launch, device)):
            deliveries = self._queue.take(device)
            launch.results = lazy_tensors(deliveries)
            launch.afterwards.append(partial(self._queue.read, deliveries))
            switched, counted = self._costs.before_graph()
            launch.afterwards.append(counted)
        if runs and launch.call != "run cached":
            launch.marks = self._names.prepare_lowering(device)
            launch.afterwards.append(self._names.rest)
        if self._explanations.on:
            with self.runtime.guard:
                launch.afterwards.append(self._explanations.before(launch, device, switched))
        if is_sync:
            launch.afterwards.append(partial(self._synced, runs))

    def pending_ops_discarded(self) -> None:
        self._queue.discard(DISCARDED)

    def counters_set(self, change: Callable[[], None]) -> None:
        with self.runtime.guard:
            self._explanations.settle()
        change()
        with self.runtime.guard:
            self._explanations.restart_counts()

    @staticmethod
    def _may_join(launch: Launch) -> bool:
        if launch.call in ("warm up", "run stablehlo") or not compat.may_execute():
            return False
        return launch.call == "run cached" or any(compat.are_pending(launch.tensors))

    def _must_join(self, launch: Launch, device: str) -> bool:
        """A graph that takes over its inputs' buffers would leave our pending ops without them."""
        if not self._queue.is_waiting(device):
            return False
        if launch.call == "run cached":
            return any(
                compat.is_donated(tensor) for tensor in launch.tensors if compat.is_lazy(tensor)
            )
        return launch.call == "sync tensors" or self._queue.needs_early_read(device, launch.tensors)

    def _synced(self, ran: bool) -> None:
        self._names.synced()
        runtime = self.runtime
        self._has_sites |= runtime.in_step
        plain = ran and runtime.discovers and not self._has_sites
        if (runtime.in_step or plain) and causes.cause_of("sync") != causes.DYNAMO_COMPILING:
            if plain and runtime.clock.follows("sync"):
                self._counted_graphs = True
                runtime.begin_step()
            runtime.signal("sync")

    def _first_run(self, model: nn.Module) -> None:
        runtime, clock = self.runtime, self.runtime.clock
        if self._counted_graphs and not self._has_sites and clock.source != "user":
            clock.advance(0)  # those graphs only set the model up
            runtime.tried = False
        self._has_sites = True
        if any(parameter.device.type == "xla" for parameter in model.parameters()):
            clock.expect("sync")


def _is_ready(tensor: Tensor) -> bool:
    return compat.has_data(tensor) and not spmd.is_spread(tensor)


def _device_of(tensors: list[Tensor]) -> str:
    return (
        next((str(t.device) for t in tensors if compat.is_lazy(t)), None) or compat.default_device()
    )
