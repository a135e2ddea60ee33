"""`diff`: finds the first tensor that differs between two runs, ranks, steps or attempts. Start at
`search`; `sides` reads tensors, `names` and `align` pair them, `judge` compares them."""

from debug_agent.agent.analysis.diff.results import Comparison, Difference, TokenDifference
from debug_agent.agent.analysis.diff.search import DiffFilter, diff
from debug_agent.agent.analysis.diff.sides import Side
from debug_agent.protos.tolerances import Tolerances

__all__ = [
    "Comparison",
    "DiffFilter",
    "Difference",
    "Side",
    "TokenDifference",
    "Tolerances",
    "diff",
]
