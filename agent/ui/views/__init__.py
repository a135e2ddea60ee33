"""What each view of the page shows, as JSON: a function of a run and of the view's URL.
Rows are pooled in DuckDB, so that an answer's size does not depend on the run's."""

from collections.abc import Callable

from debug_agent.agent.ui.query import Query
from debug_agent.agent.ui.runs import Json, Run
from debug_agent.agent.ui.views import compare, dumps, graphs, health, heatmap, site, verdict

VIEWS: dict[str, Callable[[Run, Query], Json]] = {
    "verdict": verdict.verdict,
    "heatmap": heatmap.heatmap,
    "site": site.site,
    "dumps": dumps.dumps,
    "graphs": graphs.graphs,
    "compare": compare.compare,
    "health": health.health,
}
