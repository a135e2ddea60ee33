"""`debug-agent why`: a run's first fault. Start at `verdict`. `nonfinite`, `firings`, `endings`
and `hangs` find faults, `watched` finds what was not watched, and `performance` slow ranks.
`causes` and `evidence` put a fault into words."""

from debug_agent.agent.analysis.why.verdict import Verdict, why

__all__ = ["Verdict", "why"]
