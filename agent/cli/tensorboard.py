import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from debug_agent.agent.analysis.filters import matching, within
from debug_agent.agent.cli.agents import find_store
from debug_agent.agent.cli.options import AsJson, Ranks, RunName, SitePattern, Steps, StoreUrl
from debug_agent.agent.cli.output import complain, print_json, say
from debug_agent.agent.cli.progress import progress
from debug_agent.agent.cli.selection import measured_sites, statistic, why_no_statistics
from debug_agent.agent.errors import AgentError
from debug_agent.protos.enums import STATISTICS

DEFAULT_STATS = "min,max,mean,std,l2,nan,inf"


def tensorboard(
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="TensorBoard's log directory.")
    ],
    pattern: SitePattern = None,
    store: StoreUrl = None,
    run: RunName = None,
    stats: Annotated[
        str, typer.Option(metavar="A,B", help=f"Any of {', '.join(STATISTICS)}.")
    ] = DEFAULT_STATS,
    steps: Steps = None,
    ranks: Ranks = None,
    as_json: AsJson = False,
) -> None:
    """Export a run's statistics and numeric notes as TensorBoard scalars."""
    from debug_agent.agent.analysis.tensorboard import Export

    chosen = list(dict.fromkeys(map(statistic, stats.split(","))))
    condition = within(step=steps, rank=ranks)
    opened = find_store(store, run)
    run = opened.find_run(run)
    sites = matching(known := measured_sites(opened, run), pattern)
    if pattern is not None and not sites:
        raise AgentError(why_no_statistics(run, pattern, known))
    try:
        with progress("exporting") as update:
            written = Export(opened, run, sites, chosen, condition).write(output, update)
    except OSError as error:
        raise AgentError(
            f"cannot write in {output}: {error.strerror}; choose another directory with -o"
        ) from None
    if not written:
        complain(why_no_statistics(run, pattern, known))
    if as_json:
        print_json([asdict(one) for one in written])
    elif written:
        for one in written:
            say(f"wrote {one.scalars} scalars to {one.file}")
        say(f"next: tensorboard --logdir {shlex.quote(str(output))}")
