"""Follows `torch.cuda.CUDAGraph`: adds taps while a graph is captured, and plays them in replays.

torch.compile's `mode="reduce-overhead"` and `make_graphed_callables` use that class too.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from debug_agent.adapters import sdk
from debug_agent.adapters.torch import compat
from debug_agent.adapters.torch.cuda.script import Script
from debug_agent.adapters.torch.cuda.taps import Taps
from debug_agent.adapters.torch.measurer import Measurer
from debug_agent.adapters.torch.modules.models import Models
from debug_agent.adapters.torch.training.optimizers import Optimizers
from debug_agent.protos import wire_pb2 as wire

NO_KERNEL = "measuring inside a CUDA graph needs the Triton kernel; see why it is not in use"
UNSEEN = "a CUDA graph that was captured before attach() is replayed; nothing inside it is measured"
_COMPILED_OPS = "debug_agent.adapters.torch.compiled.ops"
"""Imported only once the program compiles something."""

Original = Callable[..., Any]


class Captures:
    def __init__(
        self,
        runtime: sdk.Runtime,
        measurer: Measurer,
        models: Models,
        optimizers: Optimizers,
        is_inside_model: Callable[[], bool],
    ) -> None:
        self._guard, self._steps, self._sites = runtime.guard, runtime.steps, runtime.sites
        self._recorder = runtime.recorder
        self._measurer = measurer
        self._models = models
        self._optimizers = optimizers
        self._is_inside_model = is_inside_model
        self._scripts: sdk.WeakKeys[object, Script] = sdk.WeakKeys()
        self._capturing: dict[int, ExitStack] = {}
        """By the graph's id, what to undo when its capture ends."""
        self._has_unseen = False
        self._graphed: list[nn.Module] = []
        wrap, graph = runtime.frameworks.patches.wrap, torch.cuda.CUDAGraph
        wrap(graph, "capture_begin", self._capture_begin)
        wrap(graph, "capture_end", self._capture_end)
        wrap(graph, "replay", self._replay)
        for owner in (torch.cuda, torch.cuda.graphs):
            wrap(owner, "make_graphed_callables", self._make_graphed)

    def remarks(self) -> list[str]:
        return [UNSEEN] if self._has_unseen else []

    def shut_gates(self) -> None:
        """The graphs outlive us, and should then cost what shut gates cost."""
        for script in list(self._scripts.values()):
            if script.taps is not None:
                with script.taps.replaying():
                    pass

    def _capture_begin(self, original: Original, graph: Any, *args: Any, **kwargs: Any) -> Any:
        undo = self._capturing.setdefault(id(graph), ExitStack())
        try:
            with self._guard:
                if self._measurer.script is None:  # else a capture is running, and this one fails
                    self._prepare(graph, undo)
            return original(graph, *args, **kwargs)
        except BaseException:
            self._finish(graph)
            raise

    def _capture_end(self, original: Original, graph: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(graph, *args, **kwargs)
        finally:
            self._finish(graph)

    def _finish(self, graph: Any) -> None:
        with self._guard:
            self._capturing.pop(id(graph), ExitStack()).close()

    def _prepare(self, graph: Any, undo: ExitStack) -> None:
        measurer, steps = self._measurer, self._steps
        steps.wake()
        is_compilers = _is_in_compiled_graph() or compat.in_backward()
        stand_ins = () if is_compilers else self._stand_ins()
        needs_taps = _has_compiled_taps() if is_compilers else bool(stand_ins)
        taps = None
        try:
            streams = measurer.streams.in_use() if needs_taps else None
            if streams is not None and (ring := measurer.rings.of(streams.device)) is not None:
                taps = Taps(ring, steps.plan.has_action("histogram"))
                graph.debug_agent_taps = taps  # its kernels use that memory, also after `detach`
        finally:
            measurer.streams.capture_lock.begin_capture()
            undo.callback(measurer.streams.capture_lock.end_capture)
            script = self._scripts[graph] = Script(steps, self._recorder, taps)
            undo.callback(setattr, measurer, "script", None)
            measurer.script = script
        undo.callback(self._conclude, graph, script)
        if is_compilers:
            return
        script.no_taps_reason = NO_KERNEL if stand_ins and taps is None else ""
        undo.callback(setattr, steps, "script", None)
        steps.script = script
        calls = self._recorder.readings.ref.calls
        undo.callback(calls.update, dict(calls))
        undo.callback(calls.clear)  # a capture runs nothing, so its calls do not count
        undo.callback(self._fit_hooks)
        undo.callback(self._sites.stand_in(steps.plan, stand_ins if taps else ()))
        undo.callback(self._note_armed, script)
        self._fit_hooks()

    def _stand_ins(self) -> sdk.Probes:
        """Placeholder probes that reserve taps during capture, for all that an edit may want."""
        plan, usual = self._steps.plan, frozenset({"output", "grad"})
        asked = [(probe, probe.tensors) for probe in plan.probes]
        asked += [(rule.probe, rule.tensors) for rule in plan.rules]
        probes = [
            replace(
                probe,
                actions=frozenset({"stats"}) | (probe.actions & {"checksum"}),
                tensors=usual | (tensors & {"input"}),
            )
            for probe, tensors in asked
            if probe.may_tap and not probe.selector.chooses_ops and tensors & {"input", *usual}
        ]
        if plan.arm is not None and not plan.arms_nothing:
            blank = sdk.Probe.decode(wire.Probe(actions=["stats"], tensors=usual, every=1))
            probes.append(replace(blank, selector=replace(blank.selector, match=plan.arm)))
        return tuple(map(sdk.ProbeState, probes))

    def _note_armed(self, script: Script) -> None:
        module = script.model and script.model[0]()
        for inner in module.modules() if isinstance(module, nn.Module) else ():
            if (member := self._models.members.get(id(inner))) and inner not in self._graphed:
                request = member.hooks.site.request
                script.armed[member.hooks.site] = frozenset(request.tensors if request else ())

    def _conclude(self, graph: Any, script: Script) -> None:
        script.finish()
        self._optimizers.capture_ended()
        if script.taps is None:
            vars(graph).pop("debug_agent_taps", None)

    def _make_graphed(self, original: Original, callables: Any, *args: Any, **kwargs: Any) -> Any:
        """`make_graphed_callables` refuses a module that has hooks, so ours are taken off.
        Afterwards they run around the module's replays."""
        given = callables if isinstance(callables, tuple) else (callables,)
        try:
            with self._guard:
                self._graphed = [module for module in given if isinstance(module, nn.Module)]
                self._models.refresh()
                self._fit_hooks()
            return original(callables, *args, **kwargs)
        finally:
            self._graphed = []
            with self._guard:
                self._fit_hooks()

    def _fit_hooks(self) -> None:
        self._models.fit_hooks()
        for module in self._graphed:
            if member := self._models.members.get(id(module)):
                member.hooks.remove()

    def _replay(self, original: Original, graph: Any, *args: Any, **kwargs: Any) -> Any:
        script, counts = self._scripts.get(graph), False
        with ExitStack() as launching:
            with self._guard:
                counts = self._announce(graph, script)
            if script is not None and not self._steps.closed:
                with self._guard:
                    script.review(self._sites.due)
                    script.before_replay(self._measurer.record_tap)
                with self._guard:
                    if script.taps is not None:
                        launching.enter_context(script.taps.replaying())
            result = original(graph, *args, **kwargs)
        if script is not None and not self._steps.closed:
            with self._guard:
                script.after_replay()
                for (source, _), owner in script.ends.items() if counts else ():
                    if isinstance(optimizer := owner(), torch.optim.Optimizer):
                        self._optimizers.replayed(optimizer)
                    self._steps.signal(source, optimizer)
        return result

    def _announce(self, graph: Any, script: Script | None) -> bool:
        """Reports a replay as a call of its model. False if the replay is only part of a call."""
        self._has_unseen |= script is None
        self._sites.note_compiled_code()
        if self._is_inside_model() or _is_in_compiled_graph() or compat.in_backward():
            return False
        model, name = (script and script.model) or (lambda: None, "CUDAGraph")
        self._steps.model_called(graph if (module := model()) is None else module, name)
        return True


def _is_in_compiled_graph() -> bool:
    ops = sys.modules.get(_COMPILED_OPS)
    return ops is not None and ops.call_in_backward() is not None


def _has_compiled_taps() -> bool:
    ops = sys.modules.get(_COMPILED_OPS)
    return ops is not None and ops.has_capturable_taps.is_set()
