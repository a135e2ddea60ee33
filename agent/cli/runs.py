from debug_agent.agent.cli.agents import find_store
from debug_agent.agent.cli.options import AsJson, StoreUrl
from debug_agent.agent.cli.output import print_rows
from debug_agent.agent.cli.progress import progress


def runs(store: StoreUrl = None, as_json: AsJson = False) -> None:
    """List the runs, and say whether each is live, finished, crashed, killed, lost or ended.

    The run that was written to last comes last. `steps` counts the steps that began, and `state` is
    that of the latest attempt.
    """
    from debug_agent.agent.analysis.runs import COLUMNS, list_runs

    with progress("reading the runs"):
        opened = find_store(store)
        rows = list_runs(opened, opened.runs())
    for row in [] if as_json else rows:
        row["start"] = row["start"] and f"{row['start'].astimezone():%Y-%m-%d %H:%M:%S}"
    print_rows(COLUMNS, rows, as_json)
