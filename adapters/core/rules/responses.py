"""A rule's `then`, as far as this process carries it out. The agent logs and calls webhooks."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from debug_agent.adapters.core.guard import log
from debug_agent.adapters.core.plan import Firing, Pattern, Plan, Ranges, Rule
from debug_agent.adapters.core.probes import ProbeState
from debug_agent.adapters.core.rules.conditions import Finding
from debug_agent.adapters.core.rules.evidence import Evidence
from debug_agent.adapters.core.rules.state import RuleState
from debug_agent.adapters.core.rules.stop import Stopper

if TYPE_CHECKING:
    from debug_agent.adapters.core.runtime import Runtime


class Responses:
    def __init__(self, runtime: "Runtime") -> None:
        self.stopper = Stopper(runtime)
        self.late_dumps: tuple[ProbeState, ...] = ()
        """Probes of one step each, for the tensors that could not be held."""
        self._runtime = runtime
        self._heard: set[tuple[str, int]] | None = None
        self._enabled: set[tuple[str, int]] = set()
        self._coming: list[tuple[Rule, Firing, bool]] = []

    def respond(
        self, state: RuleState, step: int, finding: Finding, steps: Sequence[Evidence]
    ) -> None:
        """`steps` are those of the lookback, then the one that was judged."""
        runtime, rule, shot = self._runtime, state.rule, finding.shot
        details = {"when": rule.when, "kind": rule.when} | finding.details
        if shot is not None:
            details |= dict(zip(("seen_at", "tensor", "path", "phase"), shot.subject, strict=False))
            details |= {"call": shot.call}
        for evidence in steps:
            self._store_statistics(state, evidence)
        if "dump" in rule.then:
            details["dump"] = (
                "this step" if self._dump(state, finding, steps[-1]) else "a later step"
            )
        runtime.recorder.event(
            "rule",
            finding.message,
            cause=rule.name,
            site=finding.site,
            frames=finding.frames,
            details=details,
            stamp=shot.stamp if shot is not None else None,
        )
        runtime.recorder.outbox.urgent.set()
        if "log" in rule.then:
            where = f"rank {runtime.launch.identity.rank} step {step}"
            log.warning("debug-agent: rule %s fired on %s: %s", rule.name, where, finding.message)
        firing = Firing(rule.name, step, 0, finding.site or "", finding.message)
        self._coming.append((rule, firing, details.get("dump") == "a later step"))
        if "stop" in rule.then and runtime.launch.world_size == 1:  # no other rank has to agree
            self.stopper.want(0, f"rule {rule.name}: {finding.message}", rule.stop_seconds)

    def hear(self, plan: Plan) -> None:
        """Takes in the firings of the whole run. Those from before this process began are over."""
        if self._heard is None:
            self._heard = {(firing.rule, firing.step) for firing in plan.firings}
        rules = {rule.name: rule for rule in plan.rules}
        for firing in plan.firings:
            if (firing.rule, firing.step) not in self._heard and (rule := rules.get(firing.rule)):
                self._heard.add((firing.rule, firing.step))
                self._coming.append(
                    (rule, firing, rule.when == "rank_drift" and "dump" in rule.then)
                )
                if "stop" in rule.then:
                    reason = f"rule {rule.name}: {firing.message}"
                    self.stopper.want(firing.from_step, reason, rule.stop_seconds)

    def prepare(self, step: int) -> bool:
        """Carries out what is due before `step`. Returns whether `late_dumps` has changed."""
        before = self.late_dumps
        if not (before or self._coming):
            return False
        self.late_dumps = tuple(state for state in before if not state.probe.steps.end_before(step))
        for coming in [coming for coming in self._coming if coming[1].from_step <= step]:
            self._coming.remove(coming)
            rule, firing, dump = coming
            if dump:
                self.late_dumps += (_late_dump(rule, firing.site, step),)
            if rule.enable and (firing.rule, firing.step) not in self._enabled:
                self._enabled.add((firing.rule, firing.step))
                for state in self._runtime.sites.probes:
                    if state.rule is None and state.probe.name == rule.enable:
                        state.woken, state.steps = True, 0
        return self.late_dumps != before

    def _store_statistics(self, state: RuleState, evidence: Evidence) -> None:
        for shot, packed in evidence.readings:
            if (
                state in shot.order.probes
                and not shot.order.stats
                and id(shot) not in evidence.stored
            ):
                evidence.stored.add(id(shot))
                row = ("stats", *shot.stamp, shot.subject, shot.call, packed)
                state.dropped += not self._runtime.recorder.outbox.put(row)

    def _dump(self, state: RuleState, finding: Finding, evidence: Evidence) -> bool:
        """The tensor itself, and the inputs and weights of the site. False if it was not held."""
        shot = finding.shot
        if shot is None or (shot.subject, shot.call) not in evidence.held:
            return False
        for key, held in list(evidence.held.items()):
            own_call = held.call == shot.call or held.subject.tensor == "weight"
            if key == (shot.subject, shot.call) or (held.subject.site == finding.site and own_call):
                del evidence.held[key]
                row = ("dumps", *held.stamp, held.subject, held.call, state.rule.name)
                state.dropped += not self._runtime.recorder.dump(row, held.read())
        return True


def _late_dump(rule: Rule, site: str, step: int) -> ProbeState:
    enclosing = site.rpartition(":")[0] if rule.watch.selector.chooses_ops else site
    exactly = Pattern(re.compile(re.escape(enclosing + ".")))
    probe = replace(
        rule.watch,
        selector=replace(rule.watch.selector, match=exactly),
        actions=frozenset({"dump"}),
        tensors=(rule.tensors | {"input", "weight"}),
        steps=Ranges(((step, step),)),
        every=1,
    )
    return ProbeState(probe, on_behalf_of=rule.name)
