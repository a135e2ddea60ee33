"""Decides which taps a program gets, and which bits of a gate each is compiled to obey.

All hosts of a job must compile the same program. So only the plan is read here, never what one
process knows alone: its rank, a probe's counts, the time, or whether a rule has fired.
"""

from dataclasses import dataclass, field

from debug_agent.adapters.jax.lower.gate_vectors import COUNT, EVERYTHING, SUMMARY, VALUE, gate_of
from debug_agent.adapters.jax.trace.taps import NOTE, Tap
from debug_agent.adapters.sdk import (
    Plan,
    Probes,
    ProbeState,
    Rule,
    Selector,
    Site,
    SiteRequest,
    Steps,
)
from debug_agent.diagnosis.nonfinite.origin import LOSS


@dataclass
class Abilities:
    """A tap's abilities are the gate bits that it is compiled to obey.

    An instance answers for one kind of device, under the plan in force when it was made.
    """

    steps: Steps
    on_cpu: bool
    portable: bool
    _requests: dict[object, SiteRequest] = field(default_factory=dict)

    def of(self, site: Site, tap: Tap) -> int:
        """The gate bits to compile into this tap, or 0 if the program does not need the tap."""
        gate = tap.shared_gate or self.planned_gate(site, tap)
        if self.portable and tap.tensor == "extra":
            return gate
        may_be_armed = tap.tensor in ("output", "grad", NOTE) and site.enclosing is None
        if gate or not tap.is_weak or (may_be_armed and self._arms(site)):
            return gate | COUNT | SUMMARY if self.portable else EVERYTHING
        return 0

    def planned_gate(self, site: Site, tap: Tap) -> int:
        """Every bit that the plan can set in this tap's gate, on any rank and in any step."""
        if tap.tensor == NOTE:
            rules = (rule for rule in self.steps.plan.rules if not rule.probe.budget)
            return (COUNT | SUMMARY) * any(map(needs_loss, rules))
        gate, probes = gate_of(self._request(site, tap), tap), self.planned_probes(site, tap)
        if any(state.rule and "dump" in state.rule.then for state in probes):
            gate |= VALUE  # a rule dumps what it could not hold in a later step
        return gate if probes or tap.tensor == "extra" else 0

    def planned_probes(self, site: Site, tap: Tap) -> Probes:
        asked = self._request(site, tap)
        if tap.tensor == "extra":
            return tuple(state for request in asked.tensors.values() for state in request.call)
        return wanting(asked, tap)

    def _request(self, site: Site, tap: Tap) -> SiteRequest:
        is_op = site.enclosing is not None
        covering = (s for s in planned(site.probes) if s.probe.selector.chooses_ops == is_op)
        own = tuple(state for state in covering if concerns(state, tap))
        if own not in self._requests:
            self._requests[own] = SiteRequest.of(own)
        return self._requests[own]

    def _arms(self, site: Site) -> bool:
        return self.steps.plan.arms(site.name, self.on_cpu)


def wants_no_taps(plan: Plan) -> bool:
    """Whether only sections with a budget watch tensors, and `[compile] arm` reserves no tap."""
    watching = [*plan.probes, *(r.probe for r in plan.rules if r.probe.tensors or needs_loss(r))]
    return plan.arms_nothing and bool(watching) and all(probe.budget for probe in watching)


def needs_loss(rule: Rule) -> bool:
    return rule.watches_note(LOSS) or (rule.when == "nonfinite" and not rule.note)


def concerns(state: ProbeState, tap: Tap) -> bool:
    """Whether a probe that covers a tap's site, and asks for its tensor, is served by this tap."""
    rule = state.rule
    if (rule and rule.known_replicas) or any(state in site.probes for site in tap.nearer):
        return False
    if tap.tensor not in ("weight", "buffer"):
        return True
    # Rules judge the updated weights. To explain a NaN, they also need those from before the step.
    judges = rule is not None and rule.judges_new_weights
    if tap.phase == "backward":
        return judges
    return not (judges and tap.is_replaced) or (rule is not None and rule.when == "nonfinite")


def planned(probes: Probes) -> Probes:
    """Leaves out the probes that a rule has added, in this process only, for a later dump."""
    return tuple(state for state in probes if state.on_behalf_of is None)


def op_selectors(probes: Probes) -> frozenset[Selector]:
    selectors = (state.probe.selector for state in planned(probes))
    return frozenset(selector for selector in selectors if selector.chooses_ops)


def wanting(asked: SiteRequest, tap: Tap) -> Probes:
    """The states of the probes that need this tap."""
    request = asked.tensors.get(tap.tensor)
    return (request.probes if request else ()) + (asked.trace if tap.edge else ())
