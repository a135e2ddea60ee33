"""Adds lazy tensors, and `torch_xla.sync` as a step source, to the PyTorch adapter."""

from torch import nn
from torch_xla.core import xla_model

from debug_agent.adapters.core.adapter import Adapter
from debug_agent.adapters.core.runtime import Runtime
from debug_agent.adapters.torch.adapter import TorchAdapter
from debug_agent.adapters.torch_xla import compat
from debug_agent.adapters.torch_xla.lazy import LazyQueue


class XlaAdapter(Adapter):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        torch_adapter = runtime.frameworks.require("torch")
        if not isinstance(torch_adapter, TorchAdapter):
            raise ImportError("another package has replaced the adapter for torch")
        self._queue = LazyQueue(runtime.reader, self._await_sync)
        self._awaiting = False
        torch_adapter.measurer.queues["xla"] = self._queue
        torch_adapter.first_run_listeners.append(self._first_run)

    def begin_step(self) -> None:
        self._await_sync()

    def finish(self) -> None:
        self._queue.discard()

    def _first_run(self, model: nn.Module) -> None:
        if any(parameter.device.type == "xla" for parameter in model.parameters()):
            self.runtime.clock.expect("sync")
            self._await_sync()

    def _await_sync(self) -> None:
        if not self._awaiting and compat.is_runtime_up():
            self._awaiting = True
            xla_model.add_step_closure(self._synced)

    def _synced(self) -> None:
        self._awaiting = False
        if self.runtime.closed:
            return
        with self.runtime.guard:
            self._queue.read()
            if self.runtime.in_step:  # a sync with no work before it ends no step
                self.runtime.signal("sync")
