"""`bisect`: finds the op of an exported program that a backend gets wrong. `program` runs it
eagerly, `search` chooses the `pieces` to try, and `trials` runs them on one of the `backends`."""

from debug_agent.adapters.bisect.entry import bisect
from debug_agent.adapters.bisect.results import BisectError, Finding, Op, Report

__all__ = ["BisectError", "Finding", "Op", "Report", "bisect"]
