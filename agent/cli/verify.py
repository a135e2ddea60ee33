from dataclasses import asdict

import typer

from debug_agent.agent.cli.agents import find_store
from debug_agent.agent.cli.options import AsJson, RunOrAll, StoreUrl
from debug_agent.agent.cli.output import print_json, say
from debug_agent.agent.cli.progress import progress


def verify(store: StoreUrl = None, run: RunOrAll = None, as_json: AsJson = False) -> None:
    """Check every table and dump by its checksum. Exits with 1 if one is damaged or missing."""
    from debug_agent.agent.store import verify as checking

    opened = find_store(store, run)
    with progress("listing the files") as update:
        found = checking.verify(opened, None if run is None else opened.find_run(run), update)
    if as_json:
        print_json(asdict(found))
    else:
        for damaged in found.damaged:
            say(f"{opened.url}/{damaged['file']}: {damaged['problem']}")
        old = found.without_checksum
        unsure = f", {old} readable but without a checksum" if old else ""
        say(f"files: {found.sound} sound, {len(found.damaged)} damaged{unsure}")
        if found.damaged:
            say("restore each from a copy, or move it out of the store so that no query reads it")
    raise typer.Exit(1 if found.damaged else 0)
