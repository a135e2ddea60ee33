"""The first screen: what `why` says, beside the heat map and the noted numbers."""

from debug_agent.agent.ui.query import Query
from debug_agent.agent.ui.runs import CachedRun, Json
from debug_agent.agent.ui.views.dumps import of_the_fault
from debug_agent.agent.ui.views.heatmap import heatmap
from debug_agent.agent.ui.views.notes import notes

MOST_SITES = 40


def verdict(run: CachedRun, query: Query) -> Json:
    """`why` is asked about the whole run. The filters narrow only the charts."""
    fault = run.verdict["fault"] or {}
    site = fault.get("site")
    # The heat map shows a kind of tensor that the blamed site has, so that the site is in it.
    measured = run.tensors(site) if site else []
    kinds = measured or run.tensors()
    tensor = fault["tensor"] if fault.get("tensor") in kinds else next(iter(kinds), None)
    return (
        run.verdict
        | notes(run, query)
        | {
            "run": run.name,
            "charted": bool(measured),
            "dumps": of_the_fault(run),
            "heatmap": heatmap(run, query.but(tensor=tensor), most=MOST_SITES, always=site),
        }
    )
