"""Each probe's life in this process, and what a set of probes asks of one site."""

import time
from collections.abc import Mapping
from dataclasses import dataclass

from debug_agent.adapters.core.identity import Identity
from debug_agent.adapters.core.plan import Probe, Rule
from debug_agent.adapters.core.rows import Subject

TENSOR_ACTIONS = frozenset({"stats", "checksum", "dump", "print", "call", "watch"})
"""The last is what a rule does."""

JUDGED_HERE = ("nonfinite", "threshold", "spike")


class ProbeState:
    """Counts survive an edit that leaves the probe itself unchanged."""

    rule: Rule | None = None

    def __init__(self, probe: Probe, on_behalf_of: str | None = None) -> None:
        self.probe = probe
        self.on_behalf_of = on_behalf_of
        """The rule whose dump this probe takes."""
        self.woken = False
        """Whether a rule has enabled it."""
        self.last: Subject | None = None
        self.matched: set[str] = set()
        self.fired = 0
        self.dropped = 0
        self.bytes = 0
        self.steps = 0
        self.seen = False
        """Whether one of its sites has run in the current step."""
        self.tried = False
        """Whether a whole step has run in which it was due."""
        self.trouble = ""
        """Why it last gave less than was asked for."""

    def end_step(self, step: int) -> None:
        self.tried = self.tried or self.is_due(step)
        self.steps += self.seen
        self.seen = False

    def why_off(self, identity: Identity, step: int) -> str:
        """Why the probe needs no hook any more; empty while it may still fire."""
        probe = self.probe
        if not (probe.enabled or self.woken):
            return "disabled"
        if identity.rank not in probe.ranks:
            return "not for this rank"
        if probe.runs is not None and not probe.runs.matches(identity.run):
            return "not for this run"
        if probe.steps.end_before(step):
            return "its steps are over"
        if probe.limit is not None and self.steps >= probe.limit:
            return f"reached its limit of {probe.limit} steps"
        if probe.max_bytes is not None and self.bytes >= probe.max_bytes:
            return "reached its max_bytes"
        if probe.expires_at is not None and time.time() >= probe.expires_at:
            return "expired"
        return ""

    def is_due(self, step: int) -> bool:
        return step % self.probe.every == 0 and step in self.probe.steps


Probes = tuple[ProbeState, ...]


def _with(action: str, probes: Probes) -> Probes:
    return tuple(state for state in probes if action in state.probe.actions)


@dataclass(frozen=True, slots=True)
class Order:
    """What to do with one kind of tensor. However many probes ask, it is measured once."""

    probes: Probes
    stats: bool
    checksum: bool
    print: bool
    dump: Probes
    call: Probes
    needs_summary: bool
    needs_value: bool
    keeps_nonfinite: bool
    """Treat a tensor that holds NaN or inf as if `needs_value` were set, if that costs no wait."""
    judged: bool
    """Whether a rule in this process reads the summary."""
    hold_bytes: int
    """How much such rules may hold in one step for their dumps; 0 if they make none."""
    compared_for: tuple[str, ...]
    """The rules for which the agent compares the summary with other ranks'."""
    only_context: bool
    """Whether nobody asked for it, and it only helps a rule to explain another tensor."""
    only_stats: bool
    """Whether a row of `stats` is all that it asks for."""

    @classmethod
    def of(cls, probes: Probes, kind: str = "") -> "Order":
        rules = [state.rule for state in probes if state.rule is not None]
        judging = [rule for rule in rules if rule.when in JUDGED_HERE]
        dumping = [rule for rule in judging if "dump" in rule.then]
        compared = tuple(
            rule.name for rule in rules if rule.when == "rank_drift" and kind in rule.tensors
        )
        stats = bool(_with("stats", probes) or _with("checksum", probes))
        dump, call, printed = _with("dump", probes), _with("call", probes), _with("print", probes)
        return cls(
            probes,
            stats=stats,
            checksum=bool(_with("checksum", probes) or compared),
            print=bool(printed),
            dump=dump,
            call=call,
            needs_summary=bool(stats or printed or judging or compared),
            needs_value=bool(dump or call),
            keeps_nonfinite=any(rule.when == "nonfinite" for rule in dumping),
            judged=bool(judging),
            hold_bytes=max((rule.hold_bytes for rule in dumping), default=0),
            compared_for=compared,
            only_context=all(s.rule is not None and kind not in s.rule.tensors for s in probes),
            only_stats=stats and not (rules or dump or call or printed),
        )

    def explain(self, trouble: str) -> None:
        for state in self.probes:
            state.trouble = trouble


@dataclass(frozen=True, slots=True)
class Watch:
    """Everything that is asked of one site."""

    orders: Mapping[str, Order]
    """By kind of tensor: input, output, grad, weight, weight_grad, optimizer_state."""
    trace: Probes
    name: Probes

    @classmethod
    def of(cls, probes: Probes) -> "Watch":
        reading = [state for state in probes if state.probe.actions & TENSOR_ACTIONS]
        orders = {
            kind: Order.of(tuple(state for state in reading if kind in state.probe.tensors), kind)
            for kind in {kind for state in reading for kind in state.probe.tensors}
        }
        return cls(orders, _with("trace", probes), _with("name", probes))
