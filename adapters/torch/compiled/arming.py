"""Decides which modules get a tap, and forces a recompile when a graph lacks a needed tap."""

from collections.abc import Callable
from types import CodeType

from torch import nn

from debug_agent.adapters.sdk import ProbeState, Site, Sites, Steps, WeakKeys, explain_skip
from debug_agent.adapters.torch.compiled import compat
from debug_agent.adapters.torch.compiled.marks import GraphLayout, TracedSite
from debug_agent.adapters.torch.modules.hooks import HookHider
from debug_agent.adapters.torch.modules.models import Models

NO_OPS = "ops inside a compiled graph are not sites; probe their module, or run it uncompiled"
NO_SPAN = "a scope inside a compiled graph only prefixes names; it has no span"
NO_RECOMPILE = (
    "its graph was compiled without a tap, and torch.compiler.set_stance forbids compiling again; "
    "attach, and arm the site with [compile] arm, before the first call"
)
NO_LOGITS = "attention_logits has no tap at modules inside a compiled graph; run them uncompiled"
_HOST_ACTIONS = frozenset({"dump", "call", "trace", "name"})
_TAPPED_KINDS = frozenset({"input", "output", "grad", "unit_peaks"})


class Arming:
    def __init__(self, steps: Steps, sites: Sites, models: Models, hider: HookHider) -> None:
        self.recompiled: WeakKeys[CodeType, str] = WeakKeys()
        """Why we dropped each function's graphs; kept until the function is recompiled."""
        self._steps = steps
        self._sites = sites
        self._models = models
        self._hider = hider
        self._missed: WeakKeys[CodeType, set[str]] = WeakKeys()
        self._need_host: WeakKeys[CodeType, set[str]] = WeakKeys()
        self._unseen = compat.compiled_unseen()
        self._count = 0
        self._last = ""

    def prepare(self, module: nn.Module, holder: nn.Module) -> None:
        """Before Dynamo traces a call of `module`: names it, and moves audits out of the way."""
        models = self._models
        if id(module) not in models.members and self._sites.discovers:
            with self._hider.paused():
                models.discover(holder)
        if models.note_traced(module, guards_all_hooks=not compat.ignores_new_hooks()):
            with self._hider.paused():
                models.fit_hooks()

    def arms(
        self,
        layout: GraphLayout,
        traced: TracedSite,
        module: nn.Module,
        holder: nn.Module,
        on_cpu: Callable[[], bool],
    ) -> bool:
        if (code := layout.code()) is not None and traced.name in self._missed.get(code, ()):
            return True
        sites = self._models.counterparts(module, holder)
        return any(site.probes or self._steps.plan.arms(site.name, on_cpu()) for site in sites)

    def may_capture(self, layout: GraphLayout, traced: TracedSite, sites: list[Site]) -> bool:
        """Whether statistics are all that the plan can ask of these sites."""
        code = layout.code()
        if code is not None and traced.name in self._need_host.get(code, ()):
            return False
        return not any(_needs_host(state) for site in sites for state in site.probes)

    def sites_of(self, module: nn.Module, holder: nn.Module) -> list[Site]:
        return self._models.counterparts(module, holder)

    def review(self, layout: GraphLayout, sites: dict[TracedSite, Site]) -> bool:
        """Sets skip reasons on probes that the graph cannot serve. False if it drops the graph."""
        missed, captured = {}, {}
        for traced, site in sites.items():
            if site.coverage.ops_may_activate:
                _explain(site, NO_OPS, ops=True)
            if (asked := site.coverage.may_activate) and "attention_logits" in asked.tensors:
                explain_skip(asked.tensors["attention_logits"].probes, NO_LOGITS)
            if not _needs_tap(site):
                continue
            if traced.type == "scope":
                _explain(site, NO_SPAN)
            elif traced.skip_reason:
                _explain(site, traced.skip_reason)
            elif not traced.armed:
                missed[traced.name] = site
            elif layout.was_captured and traced.is_capturable and self._is_host_needed(site):
                captured[traced.name] = site
        if not (missed or captured) or (code := layout.code()) is None:
            return True
        if not compat.may_recompile():
            for site in (missed | captured).values():
                _explain(site, NO_RECOMPILE)
            return True
        self._missed.setdefault(code, set()).update(missed)
        self._need_host.setdefault(code, set()).update(captured)
        first = next(iter((missed or captured).values())).name
        if missed:
            self._drop(code, f"{first} had no tap; [compile] arm gives it one in advance")
        else:
            self._drop(code, f"more than statistics of {first} cuts the CUDA graph there")
        return False

    def review_unseen(self) -> None:
        """Drops the graphs compiled before `attach`, which have no taps, once a probe needs one."""
        if not self._unseen:
            return
        self._sites.note_compiled_code()
        if not (tapping := [state for state in self._sites.live if state.probe.may_tap]):
            return
        if not compat.may_recompile():
            explain_skip(tapping, NO_RECOMPILE)
            return
        while self._unseen:
            self._drop(self._unseen.pop(), "it was compiled before attach(); attach earlier")

    def remarks(self) -> list[str]:
        if not self._count:
            return []
        return [f"functions compiled again for probes: {self._count} (last {self._last})"]

    def _is_host_needed(self, site: Site) -> bool:
        return any(_needs_host(state) for state in site.probes if state in self._sites.live)

    def _drop(self, code: CodeType, why: str) -> None:
        compat.forget_graphs(code)
        self.recompiled[code] = why
        self._count += 1
        self._last = f"{code.co_name} at step {self._steps.number}: {why}"


def _needs_host(state: ProbeState) -> bool:
    needs = state.probe.actions & _HOST_ACTIONS or "unit_peaks" in state.probe.tensors
    return bool(needs and not state.probe.selector.chooses_ops)


def _needs_tap(site: Site) -> bool:
    request = site.coverage.may_activate
    return request is not None and bool(
        request.trace or request.name or _TAPPED_KINDS & {*request.tensors}
    )


def _explain(site: Site, skip_reason: str, ops: bool = False) -> None:
    for state in site.probes:
        if state.probe.selector.chooses_ops == ops:
            state.skip_reason = skip_reason
