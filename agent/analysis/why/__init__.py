"""`debug-agent why`: a run's first fault. `run` reads the store for the searches in diagnosis/,
`watched` finds what was not watched, and `verdict` assembles the answer."""

from debug_agent.agent.analysis.why.verdict import Verdict, why

__all__ = ["Verdict", "why"]
