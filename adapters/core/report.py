"""What `status` shows about this process."""

import difflib
from functools import lru_cache
from typing import TYPE_CHECKING

from debug_agent.adapters.core.probes import ProbeState
from debug_agent.adapters.core.rows import utf8
from debug_agent.protos import wire_pb2 as wire

if TYPE_CHECKING:
    from debug_agent.adapters.core.runtime import Runtime


def build_report(runtime: "Runtime") -> wire.Report:
    identity, outbox = runtime.launch.identity, runtime.recorder.outbox
    return wire.Report(
        identity=wire.Identity(run=utf8(identity.run), rank=identity.rank),
        step=runtime.clock.moment.step,
        step_source=runtime.clock.source,
        plan=runtime.plan.hash,
        plan_step=runtime.plan_step,
        rejected_plan=runtime.rejection[0],
        rejected_because=runtime.rejection[1],
        missed_step=runtime.missed_step,
        steps_per_second=runtime.clock.pace,
        world_size=runtime.launch.world_size,
        probes=[
            _probe_report(state, state.fired, runtime)
            for state in runtime.sites.probes
            if state.rule is None and state.on_behalf_of is None
        ],
        rules=[_probe_report(state, state.firings, runtime) for state in runtime.judge.states],
        frameworks=runtime.frameworks.describe(),
        problems=[utf8(problem) for problem in list(runtime.guard.problems.values())],
        records=outbox.records,
        dropped=outbox.dropped,
        queued_bytes=outbox.used + runtime.recorder.budget.used,
    )


def _probe_report(state: ProbeState, fired: int, runtime: "Runtime") -> wire.ProbeReport:
    return wire.ProbeReport(
        name=state.probe.name,
        matched=len(state.matched),
        fired=fired,
        dropped=state.dropped,
        note=utf8(_note(state, runtime)),
    )


def _note(state: ProbeState, runtime: "Runtime") -> str:
    if off := state.why_off(runtime.launch.identity, runtime.clock.moment.step):
        return off
    if state.trouble or state.fired or not state.probe.tensors:
        return state.trouble
    # `inspect` and op sites appear as they run, so only a whole step can show that none matches.
    if not state.matched and (
        state.tried or (runtime.tried and not state.probe.selector.chooses_ops)
    ):
        return _matched_nothing(state, runtime, len(runtime.sites.all()))
    if not state.tried:
        return "waiting for its first step"
    kinds = " or ".join(sorted(state.probe.tensors))
    return f"its sites have not run, or have no {kinds}"


@lru_cache(maxsize=256)
def _matched_nothing(state: ProbeState, runtime: "Runtime", _known_sites: int) -> str:
    sites = runtime.sites.all()[:5000]
    if not sites:
        return "matched nothing: no site is known; pass the model to attach, or call inspect"
    names = sorted({site.name for site in sites if site.enclosing is None})
    others = sorted({site.type for site in sites} | {site.source.split("/")[-1] for site in sites})
    nearest = [
        near
        for pattern in state.probe.patterns[:8]
        for near in difflib.get_close_matches(pattern[:200], names + others, n=3, cutoff=0.5)
    ]
    return f"matched nothing; nearest: {', '.join(list(dict.fromkeys(nearest or names))[:5])}"
