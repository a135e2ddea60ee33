"""Turns a config into the plan that adapters receive."""

import time
from collections.abc import Iterable

from debug_agent.agent.config import globs, limits, schema
from debug_agent.agent.config.loader import Loaded
from debug_agent.agent.config.rules import Rule
from debug_agent.agent.config.selection import Selection
from debug_agent.agent.config.units import Span
from debug_agent.agent.errors import ConfigError
from debug_agent.protos import wire_pb2 as wire


class Planner:
    """Remembers when each probe appeared, so that an edit elsewhere does not restart `expires`."""

    def __init__(self) -> None:
        self._since: dict[tuple[str, schema.Probe], float] = {}

    def plan(self, loaded: Loaded) -> wire.Plan:
        config, now = loaded.config, time.time()
        since = {item: self._since.get(item, now) for item in config.probe.items()}
        arm = config.compile.arm
        plan = wire.Plan(
            hash=loaded.hash,
            probes=[_probe(name, probe, start) for (name, probe), start in since.items()],
            rules=[_rule(name, rule) for name, rule in config.rule.items()],
            step_source=config.step.source,
            queue_row_bytes=config.queue.rows,
            queue_tensor_bytes=config.queue.tensors,
            explain=_explain(config.explain),
            arm=None if arm is None else globs.site_regex(arm),
            graphs=[wire.Graph(name=name, **g.model_dump()) for name, g in config.graph.items()],
        )
        if plan.ByteSize() > limits.MAX_PLAN_BYTES:
            raise ConfigError(f"{loaded.path}: {limits.TOO_MANY_NAMES}")
        self._since = since
        return plan


def _ranges(spans: Iterable[Span]) -> list[wire.Range]:
    return [wire.Range(first=first, last=last) for first, last in spans]


def _watching(name: str, selection: Selection, tensors: Iterable[str]) -> wire.Probe:
    files = (source.file for source in selection.source)
    return wire.Probe(
        name=name,
        selector=selection.encode(),
        patterns=[*selection.match, *selection.type, *selection.op, *files],
        tensors=tensors,
        ranks=_ranges(selection.ranks),
        steps=_ranges(selection.steps),
        every=selection.every,
        budget=selection.budget or 0,
        runs=globs.flat_regex(selection.runs),
        enabled=selection.enabled,
    )


def _probe(name: str, probe: schema.Probe, since: float) -> wire.Probe:
    message = wire.Probe(
        actions=probe.actions,
        limit=probe.limit,
        expires_at=None if probe.expires is None else since + probe.expires,
        max_bytes=probe.max_bytes,
        callback=probe.callback or "",
    )
    message.MergeFrom(_watching(name, probe, probe.tensors))
    return message


def _rule(name: str, rule: Rule) -> wire.Rule:
    """The webhook's URL is left out: it is a secret, and only the agent posts to it."""
    return wire.Rule(
        watch=_watching(name, rule, rule.tensors or ()),
        when=rule.when,
        then=rule.then,
        lookback=rule.lookback,
        cooldown=rule.cooldown,
        limit=rule.limit,
        hold_bytes=rule.hold_bytes,
        enable=rule.enable or "",
        stat=rule.stat or "",
        above=rule.above,
        below=rule.below,
        factor=rule.factor or 0,
        window=rule.window or 0,
        count=rule.count or 0,
        after_seconds=rule.after or 0,
        stop_seconds=rule.stop_within,
        note=rule.note or "",
        checks=rule.checks or (),
        known_replicas=bool(rule.known_replicas),
    )


def _explain(explain: schema.Explain) -> wire.Explain:
    return wire.Explain(
        executions=explain.executions,
        compilations=explain.compilations,
        prints=explain.print_ranks is not None,
        print_ranks=_ranges(explain.print_ranks or ()),
    )
