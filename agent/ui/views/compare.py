"""Two runs side by side: what `diff` says, their heat maps, and one site's curves."""

from dataclasses import asdict

from debug_agent.agent.analysis import diff
from debug_agent.agent.errors import AgentError
from debug_agent.agent.ui.query import Query
from debug_agent.agent.ui.runs import Json, Run
from debug_agent.agent.ui.views.heatmap import bucket_for, heatmap
from debug_agent.agent.ui.views.site import curves


def compare(run: Run, query: Query) -> Json:
    """By default, with the latest other run, at the site where they first differ."""
    others = [name for name in reversed(run.store.runs()) if name != run.name]
    if not others:
        return {"other": None}
    other = run.runs.open(query.get("other") or others[0])
    answer = _difference(run, other, query)
    first = answer["first"] or {}
    query = query.but(tensor=query.get("tensor") or first.get("tensor"))
    bucket = bucket_for([*run.outline, *other.outline], query)
    ours = heatmap(run, query, bucket=bucket)
    tensor = ours["tensor"]
    theirs = heatmap(other, query.but(tensor=tensor), bucket=bucket)
    shared = [name for name in ours["sites"] if name in theirs["sites"]]
    site = query.get("site") or first.get("site") or next(iter(shared), None)
    both = (run, other) if site and all(tensor in r.tensors(site) for r in (run, other)) else ()
    return answer | {
        "run": run.name,
        "other": other.name,
        "others": others,
        "heatmaps": [ours, theirs],
        "site": site,
        "curves": [curves(each, query, str(site), tensor, bucket) for each in both],
    }


def _difference(run: Run, other: Run, query: Query) -> Json:
    match = [pattern] if (pattern := query.get("match")) else []
    selection = diff.Selection(match, steps=query.get("steps"), ranks=query.get("ranks"))
    sides = diff.Side(run.store, run.name), diff.Side(other.store, other.name)
    try:
        found = diff.diff(*sides, selection, context=0)
    except AgentError as error:  # the runs can still be looked at
        return {"first": None, "compared": 0, "notes": [str(error)]}
    first = found.first and asdict(found.first.a) | asdict(found.first.verdict)
    return {"first": first, "compared": sum(found.compared.values()), "notes": found.notes}
