"""Patterns to offer in the Sites field, made from the names that a run really has."""

from collections import Counter
from collections.abc import Sequence

from debug_agent.agent.config.globs import family
from debug_agent.agent.config.nearest import nearest
from debug_agent.agent.ui.query import Query
from debug_agent.agent.ui.runs import Json

MOST_NEAREST = 3
MOST_NAMES_SEARCHED = 5000


def offers(names: Sequence[str], query: Query) -> Json:
    """An `example` that matches some of `names`, and the `nearest` to a pattern that does not."""
    families = Counter(family(name) for name in names[:MOST_NAMES_SEARCHED])
    pattern = query.get("match")
    near = nearest(pattern, names) if pattern is not None and not query.matching(names) else []
    example = max(families, key=families.__getitem__, default=None)
    return {"example": example, "nearest": near[:MOST_NEAREST]}
