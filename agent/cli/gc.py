import datetime
from collections.abc import Callable
from typing import Annotated, TypeVar

import typer

from debug_agent.agent.cli.agents import find_store
from debug_agent.agent.cli.options import AsJson
from debug_agent.agent.cli.output import complain, print_json, print_table, say
from debug_agent.agent.cli.progress import progress
from debug_agent.agent.errors import AgentError, StoreError

T = TypeVar("T")


def gc(
    store: Annotated[
        str | None,
        typer.Option(
            "--store",
            metavar="URL",
            help="A directory or an fsspec URL. Default: the agent's store.",
        ),
    ] = None,
    older_than: Annotated[
        str | None,
        typer.Option(
            metavar="AGE", help="Remove the runs last written longer ago than this, such as 30d."
        ),
    ] = None,
    max_bytes: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE", help="Remove the oldest runs until the rest fit in this, such as 1TB."
        ),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", "-n", help="Only list the runs that would be removed.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Remove whole runs from a store, by age or size. A run that is still attached stays."""
    from debug_agent.agent.config.units import parse_duration, parse_size
    from debug_agent.agent.store import collect

    age = _parse("--older-than", older_than, parse_duration)
    limit = _parse("--max-bytes", max_bytes, parse_size)
    if age is None and limit is None:
        raise AgentError("say what to remove, with --older-than AGE, --max-bytes SIZE or both")
    # A command that deletes must not guess its store from ./probes.toml.
    files = find_store(store, by_config=False).files
    with progress("listing the runs") as update:
        runs = collect.list_runs(files)
        chosen = collect.choose(runs, age, limit)
        failures = []
        if not dry_run:
            for run in list(chosen):
                update(f"removing {run.name}")
                try:
                    collect.remove(files, run)
                except PermissionError as error:
                    failures.append(f"cannot remove run {run.name}: {error}")
                    chosen.remove(run)
            if age is not None:
                collect.forget_dead_nodes(files, age)
    freed = sum(run.size for run in chosen)
    left = sum(run.size for run in runs) - freed
    rows = [{"run": run.name, "bytes": run.size, "updated": _date(run.updated)} for run in chosen]
    if as_json:
        print_json({"dry_run": dry_run, "runs": rows, "freed_bytes": freed, "left_bytes": left})
    else:
        if rows:
            print_table(list(rows[0]), (list(row.values()) for row in rows))
        verb = "would remove" if dry_run else "removed"
        say(f"{verb} {len(rows)} of {len(runs)} runs, {freed} bytes, which leaves {left}")
    if failures:
        remedy = "check your permission to delete, and any lock on the files; then run gc again"
        raise StoreError("\n".join([*failures, remedy]))
    if limit is not None and left > limit:
        complain("what is left is over --max-bytes, but belongs to runs that are still attached")


def _parse(option: str, text: str | None, parse: Callable[[str], T]) -> T | None:
    try:
        return None if text is None else parse(text)
    except ValueError as error:
        raise AgentError(f"bad {option}: {error}") from None


def _date(seconds: float) -> str:
    return datetime.datetime.fromtimestamp(seconds, datetime.UTC).isoformat(timespec="seconds")
