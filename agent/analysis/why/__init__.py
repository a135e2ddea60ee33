"""`debug-agent why`: a run's first fault. `nonfinite` and `firings` find the candidates, `habits`
sums up what is worth knowing besides, and `verdict` words it."""

from debug_agent.agent.analysis.why.verdict import Verdict, why

__all__ = ["Verdict", "why"]
