"""The hooks on one module. They exist only while a probe may fire there."""

import weakref
from typing import Any

from torch import nn
from torch.compiler import is_compiling

from debug_agent.adapters.sdk import Guard, Site, SiteRequest
from debug_agent.adapters.torch import compat
from debug_agent.adapters.torch.compat import is_fx_tracing
from debug_agent.adapters.torch.derived.unit_peaks import UnitPeaks
from debug_agent.adapters.torch.modules.hooks import Hook
from debug_agent.adapters.torch.modules.open_calls import OpenCalls
from debug_agent.adapters.torch.modules.ops import Ops
from debug_agent.adapters.torch.native._visits import ModuleVisits, Visits


class ModuleHooks:
    """The hooks are Python functions, since Dynamo must be able to trace past them."""

    def __init__(
        self,
        guard: Guard,
        visits: Visits,
        calls: OpenCalls,
        ops: Ops,
        peaks: UnitPeaks,
        module: nn.Module,
        site: Site,
    ) -> None:
        self.site = site
        self.visits = ModuleVisits(visits, site, weakref.ref(module))
        self.before_hook: Hook | None = None
        self.after_hook: Hook | None = None
        self._guard = guard
        self._calls = calls
        self._ops = ops
        self._peaks = peaks
        self._hooked = id(module)
        self._has_peaks = False
        self._has_opened = False
        """Whether it has ever put a call on the stack. If not, the stack need not be searched."""
        self._encloses = False
        """Whether a call may need a span, a profiler range, or its ops watched."""

    @property
    def installed(self) -> tuple[bool, bool]:
        return self.before_hook is not None, self.after_hook is not None

    def fit(self, module: nn.Module, request: SiteRequest | None, tracks_ops: bool) -> None:
        """Adds or removes hooks on `module`, so that they can serve `request`."""
        kinds = {} if request is None else request.tensors
        self._encloses = tracks_ops or bool(request and (request.trace or request.name))
        self._encloses |= "attention_logits" in kinds
        self._has_peaks = "unit_peaks" in kinds
        before = self._encloses or "input" in kinds
        after = before or "output" in kinds or "grad" in kinds or self._has_peaks
        if (before, after) == self.installed and self._hooked == id(module):
            return
        self.remove()
        self._hooked = id(module)
        if before:
            self.before_hook = Hook(module, self.before, before=True)
        if after:
            self.after_hook = Hook(module, self._after, before=False, always=before)

    def remove(self) -> None:
        for hook in (self.before_hook, self.after_hook):
            if hook is not None:
                hook.remove()
        self.before_hook = self.after_hook = None
        self.visits.outer_chain = self.visits.chain_check = None
        self.visits.forget_calls()

    def before(self, _module: nn.Module, args: Any, kwargs: dict[str, Any] | None = None) -> None:
        # A hook that was removed as its module's call began still runs once, without `kwargs`.
        if is_compiling() or kwargs is None or is_fx_tracing():
            return
        try:
            phase = self.visits.before(args, kwargs)
            if self._encloses and not compat.is_jit_tracing():
                self._has_opened, request = True, self.site.request if phase else None
                call = self._calls.open(self.site, request, phase or "")
                self._ops.watch(call, (args, kwargs))
        except Exception as error:
            if not self._guard.absorbs(error):
                raise

    def _after(self, _module: nn.Module, _args: Any, output: Any) -> None:
        if is_compiling() or is_fx_tracing():
            return
        try:
            if self._has_opened and (call := self._calls.innermost(self.site)):
                self._ops.close(call)
            self.visits.after(output)
            if self._has_peaks and not compat.is_jit_tracing():
                self._peaks.record(self.site, output)
        except Exception as error:
            if not self._guard.absorbs(error):
                raise
