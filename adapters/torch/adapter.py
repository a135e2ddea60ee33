"""Puts the parts of the PyTorch adapter together."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from debug_agent.adapters.core.adapter import Adapter
from debug_agent.adapters.core.identity import Placement
from debug_agent.adapters.core.probes import Watch
from debug_agent.adapters.core.runtime import Runtime
from debug_agent.adapters.core.sites import Site
from debug_agent.adapters.torch import compat
from debug_agent.adapters.torch.compiled.support import CompileSupport
from debug_agent.adapters.torch.measure import Measurer
from debug_agent.adapters.torch.models import Models
from debug_agent.adapters.torch.ops import Ops
from debug_agent.adapters.torch.optimizers import Optimizers
from debug_agent.adapters.torch.outermost import Outermost
from debug_agent.adapters.torch.parameters import Parameters
from debug_agent.adapters.torch.taps import Tap
from debug_agent.adapters.torch.tensors import can_copy
from debug_agent.adapters.torch.visits import Range, Visits


class TorchAdapter(Adapter):
    tensor_types = (Tensor,)

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self.measurer = Measurer(runtime)
        self.first_run_listeners: list[Callable[[nn.Module], None]] = []
        self._visits = Visits(runtime, self.measurer)
        self._ops = Ops(runtime, self._visits)
        self._models = Models(runtime, lambda site: Tap(site, runtime, self._visits, self._ops))
        self._parameters = Parameters(runtime, self._models, self.measurer)
        self._optimizers = Optimizers(runtime, self._parameters)
        self._outermost = Outermost(runtime, self._models, self._first_run)
        self.compiled = CompileSupport(
            runtime, self._models, self._visits, self.measurer, self._outermost
        )

    def adopt(self, model: object, name: str) -> bool:
        if isinstance(model, nn.Module):
            self._models.adopt(model, name)
        return isinstance(model, nn.Module)

    def inspect(self, value: Any, site: Site, extras: tuple[Any, ...]) -> Any:
        if (watch := site.watch) is not None and not compat.is_jit_tracing():
            phase, call = self._visits.number(site)
            if watch.trace or watch.name:
                Range(self.runtime, site, watch, phase).close()
            self._visits.outputs(site, watch, phase, call, value, extras)
        return value

    @contextmanager
    def scope(self, site: Site) -> Iterator[None]:
        if site.standing_ops and not self._models.scopes_track_ops:
            self._models.scopes_track_ops = True
            self._models.fit_taps()
        opened = None
        if site.watch is not None and site.watch.name:  # the core records the span
            opened = Range(self.runtime, site, Watch({}, (), site.watch.name), "forward")
        enclosure = self._ops.push(site)
        yield
        if enclosure is not None:
            self._ops.pop(enclosure)
        if opened is not None:
            opened.close()

    def fetch(self, tensor: Any, deliver: Callable[[NDArray[Any]], None]) -> None:
        def lost(_reason: str) -> None:
            self.runtime.recorder.outbox.lose("notes")

        if can_copy(tensor):
            self.measurer.fetch([tensor], lambda arrays: deliver(arrays[0]), lost)
        else:
            lost("")

    def rebind(self) -> None:
        self._models.scopes_track_ops = False
        self._models.fit_taps()
        self.compiled.rebind()

    def begin_step(self) -> None:
        self._models.refresh()
        self._parameters.weigh(self._optimizers.living())

    def end_step(self) -> None:
        self._visits.end_step()
        self._parameters.end_step()
        self._optimizers.forget_interrupted_steps()
        self._outermost.rearm()
        self.compiled.end_step()
        self.measurer.send()

    def flush(self) -> None:
        self.measurer.send()

    def remarks(self) -> list[str]:
        return self.compiled.remarks()

    def placement(self) -> Placement | None:
        if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            return None
        return Placement(torch.distributed.get_rank(), _agree, torch.distributed.get_world_size())

    def is_helper_process(self) -> bool:
        return torch.utils.data.get_worker_info() is not None

    def close(self) -> None:
        self.compiled.close()
        self._outermost.close()
        self._optimizers.close()
        self._models.close()
        self._parameters.end_step()
        self._visits.end_step()
        self._ops.pop()

    def _first_run(self, model: nn.Module) -> None:
        self._optimizers.search(model)
        for listener in self.first_run_listeners:
            listener(model)
        if self.runtime.in_step:  # found after the step's other weights were measured
            self._parameters.weigh(self._optimizers.living())


def _agree(name: str) -> str:
    return str(compat.default_store().compare_set("debug_agent/run", "", name).decode())
