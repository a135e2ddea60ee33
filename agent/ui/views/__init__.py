"""The data behind each view of the page: a function from a run and a URL's query to JSON. Rows are
aggregated in DuckDB, so that a response does not grow with the run."""

from collections.abc import Callable

from debug_agent.agent.ui.query import Query
from debug_agent.agent.ui.runs import CachedRun, Json
from debug_agent.agent.ui.views import (
    compare,
    dumps,
    graphs,
    heatmap,
    layers,
    probes,
    site,
    verdict,
)

VIEWS: dict[str, Callable[[CachedRun, Query], Json]] = {
    "verdict": verdict.verdict,
    "layers": layers.layers,
    "heatmap": heatmap.heatmap,
    "site": site.site,
    "dumps": dumps.dumps,
    "graphs": graphs.graphs,
    "compare": compare.compare,
    "probes": probes.probes,
}
