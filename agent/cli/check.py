from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from debug_agent.agent.cli.agents import find_store
from debug_agent.agent.cli.options import AsJson, RunName
from debug_agent.agent.cli.output import print_json, print_table, say
from debug_agent.agent.cli.sites import SQL

if TYPE_CHECKING:
    from debug_agent.agent.config.loader import Loaded

EXAMPLES = 3


def check(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The config.", show_default=False)],
    sites: Annotated[
        bool,
        typer.Option(
            "--sites", help="Try the patterns on a run's sites; exit 1 if one matches nothing."
        ),
    ] = False,
    store: Annotated[
        str | None, typer.Option("--store", metavar="URL", help="The store. Default: FILE's.")
    ] = None,
    run: RunName = None,
    as_json: AsJson = False,
) -> None:
    """Validate a config, and print it with its defaults filled in.

    --store and --run imply --sites. A run lists ops only inside the sites where an op probe was
    active, so patterns for other ops cannot be tried.
    """
    import tomlkit

    from debug_agent.agent.config.loader import load
    from debug_agent.agent.config.plan import Planner

    loaded = load(file)
    Planner().plan(loaded)
    if sites or store is not None or run is not None:
        _check_sites(loaded, loaded.store_url if store is None else store, run, as_json)
    elif as_json:
        print_json(loaded.understood(), indent=2)
    else:
        say(tomlkit.dumps(loaded.understood()).strip())


def _check_sites(loaded: "Loaded", url: str, run: str | None, as_json: bool) -> None:
    from debug_agent.agent.config.trial import try_patterns
    from debug_agent.diagnosis.run import ListedSite

    store = find_store(url)
    run = store.find_run(run)
    rows = store.query(SQL, run=run).to_pylist()
    known = [ListedSite(row["site"], row["type"] or "", row["source"] or "") for row in rows]
    trials = try_patterns(loaded.config, known)
    if as_json:
        print_json([asdict(trial) for trial in trials])
    else:
        say(f"run {run} has {len(known)} sites")
        print_table(
            ("kind", "name", "matched", "sites"),
            ((t.kind, t.name, len(t.sites), t.note or _some(t.sites)) for t in trials),
            alarming={number for number, trial in enumerate(trials) if trial.unmatched},
        )
    raise typer.Exit(1 if any(trial.unmatched for trial in trials) else 0)


def _some(sites: list[str]) -> str:
    return ", ".join(sites[:EXAMPLES]) + (", ..." if len(sites) > EXAMPLES else "")
