"""A rule's life in this process. To the sites it is one more probe."""

from collections import defaultdict, deque

from debug_agent.adapters.core.identity import Identity
from debug_agent.adapters.core.plan import Rule
from debug_agent.adapters.core.probes import ProbeState
from debug_agent.adapters.core.rules.conditions import condition_for


class RuleState(ProbeState):
    rule: Rule

    def __init__(self, rule: Rule) -> None:
        super().__init__(rule.watch)
        self.rule = rule
        self.condition = condition_for(rule)
        self.firings = 0
        self.fired_at: int | None = None
        self.compilations: defaultdict[str, deque[int]] = defaultdict(
            lambda: deque(maxlen=min(rule.count, 1 << 20))
        )
        """By the user's line, the steps of the latest."""

    def why_off(self, identity: Identity, step: int) -> str:
        if self.firings >= self.rule.limit:
            return f"reached its limit of {self.rule.limit} firings"
        return super().why_off(identity, step)

    def may_fire(self, step: int) -> bool:
        cooling = self.fired_at is not None and 0 <= step - self.fired_at <= self.rule.cooldown
        return self.firings < self.rule.limit and not cooling
