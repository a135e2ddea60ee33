from pathlib import Path
from typing import Annotated

import typer

from debug_agent.agent.analysis.filters import within
from debug_agent.agent.cli.agents import find_store
from debug_agent.agent.cli.options import Ranks, RunName, Steps, StoreUrl
from debug_agent.agent.cli.output import complain, say
from debug_agent.agent.cli.progress import progress
from debug_agent.agent.errors import AgentError

REMEDY = 'spans come from a probe with actions = ["trace"]'


def trace(
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="Where to write it.")
    ] = Path("trace.pftrace"),
    store: StoreUrl = None,
    run: RunName = None,
    steps: Steps = None,
    ranks: Ranks = None,
) -> None:
    """Write all ranks' spans, executions, compilations and rule firings for Perfetto.

    Open the file at https://ui.perfetto.dev. --steps and --ranks keep it small. Repeats of one
    compilation or execution are stored as a count, and show as one point: "new shape (12 more)".
    """
    from debug_agent.agent.analysis.timeline import Timeline

    condition = within(step=steps, rank=ranks)
    opened = find_store(store, run)
    run = opened.find_run(run)
    timeline = Timeline(opened, run, condition)
    if not timeline.processes:
        where = " in those steps and ranks" if steps or ranks else ""
        raise AgentError(f"run {run} has no span or event{where}; {REMEDY}")
    try:
        with output.open("wb") as file, progress("writing the timeline") as update:
            timeline.write(file, lambda process: update(f"writing {process}"))
    except OSError as error:
        raise AgentError(f"cannot write {output}: {error.strerror}; choose another -o") from None
    if not timeline.spans:
        complain(f"it holds events alone; {REMEDY}")
    say(f"wrote {output} (spans: {timeline.spans}, events: {timeline.events}); Perfetto opens it")
