"""Shell completion of run, site and probe names."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path

import typer

from debug_agent.agent.cli.agents import find_agent, find_store
from debug_agent.agent.errors import AgentError
from debug_agent.protos.address import AddressError

# The shell inserts a candidate as it is, so a name that needs quoting is not offered.
_NEEDS_NO_QUOTES = re.compile(r"\w[\w.+/-]*")


def runs(ctx: typer.Context, incomplete: str) -> list[str]:
    return _offer(lambda: find_store(ctx.params.get("store")).runs(), incomplete)


def sites(ctx: typer.Context, incomplete: str) -> list[str]:
    def known() -> list[str]:
        store = find_store(ctx.params.get("store"), run := ctx.params.get("run"))
        table = store.query("SELECT DISTINCT site FROM sites", run=store.find_run(run))
        return sorted(table["site"].to_pylist())

    return _offer(known, incomplete)


def probes(ctx: typer.Context, incomplete: str) -> list[str]:
    def known() -> Iterable[str]:
        from debug_agent.agent.config.loader import load

        path = ctx.params.get("config")
        if path is None and (agent := find_agent(ctx.params.get("run"))) is not None:
            path = agent.config_path
        return () if path is None else load(Path(path)).config.probe

    return _offer(known, incomplete)


def _offer(known: Callable[[], Iterable[str]], incomplete: str) -> list[str]:
    try:
        names = known()
    except (AgentError, AddressError, OSError):
        return []
    return [
        name for name in names if name.startswith(incomplete) and _NEEDS_NO_QUOTES.fullmatch(name)
    ]
