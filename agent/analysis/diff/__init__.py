"""`diff`: the first tensor at which two runs, ranks, steps or attempts part. `sides` reads them,
`names` and `align` pair their tensors, `arrays` and `figures` judge a pair, `search` leads."""

from debug_agent.agent.analysis.diff.results import Comparison, Difference
from debug_agent.agent.analysis.diff.search import Selection, diff
from debug_agent.agent.analysis.diff.sides import Side
from debug_agent.agent.analysis.diff.tolerances import Tolerances

__all__ = ["Comparison", "Difference", "Selection", "Side", "Tolerances", "diff"]
