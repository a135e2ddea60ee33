from typing import TYPE_CHECKING, Annotated, Any

import typer

from debug_agent.agent.cli.agents import absent, find_agent, has_run
from debug_agent.agent.cli.options import AsJson
from debug_agent.agent.cli.output import print_json, print_table, say
from debug_agent.agent.errors import AgentError

if TYPE_CHECKING:
    from google.protobuf.message import Message

    from debug_agent.protos import wire_pb2 as wire


def status(
    run: Annotated[
        str | None, typer.Option("--run", metavar="NAME", help="Only this run. Default: all.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show the agent, its config, and what each probe is doing on each rank."""
    found = find_agent(run)
    if found is None:
        raise absent()
    if run is not None and not has_run(found, run):
        known = ", ".join(sorted({p.report.identity.run for p in found.processes})) or "none"
        raise AgentError(f"no agent on this node knows a run {run!r}; known runs: {known}")
    described = describe(found, None if run == found.run else run)
    if as_json:
        print_json(described, indent=2)
    else:
        _print(described)


def describe(found: "wire.Status", run: str | None) -> dict[str, Any]:
    described = _fields(found)
    ranks = []
    for process in described.pop("processes"):
        report, hello = process.pop("report"), process.pop("hello")
        ranks.append(report.pop("identity") | {"host": hello["host"], "pid": hello["pid"]})
        ranks[-1] |= process | report
    ranks.sort(key=lambda rank: (rank["connected"], rank["run"], rank["rank"], rank["attempt"]))
    return described | {"ranks": [rank for rank in ranks if run in (None, rank["run"])]}


def _fields(message: "Message") -> dict[str, Any]:
    """Unlike protobuf's own JSON, it keeps 64-bit numbers as numbers. Empty text is None."""

    def convert(value: Any) -> Any:
        if hasattr(value, "DESCRIPTOR"):
            return _fields(value)
        if isinstance(value, str | bytes | int | float):
            return None if value == "" else value
        if hasattr(value, "items"):
            return {key: convert(inner) for key, inner in sorted(value.items())}
        return [convert(inner) for inner in value]

    return {
        field.name: convert(getattr(message, field.name)) for field in message.DESCRIPTOR.fields
    }


def _print(agent: dict[str, Any]) -> None:
    say(f"agent   {agent['address']} (pid {agent['pid']}, version {agent['version']})")
    say(f"config  {agent['config_path']} ({agent['config_hash']})")
    if agent["config_error"]:
        say(f"        the last edit was refused: {agent['config_error']}")
    say(f"store   {agent['store']}")
    if agent["store_error"]:
        say(f"        {agent['store_error']}")
    if not agent["ranks"]:
        say("\nNo process has attached. Call adapters.attach(), or use `debug-agent run`.")
    for rank in agent["ranks"]:
        _print_rank(rank, agent["config_hash"])


def _print_rank(rank: dict[str, Any], config_hash: str) -> None:
    state = "attached" if rank["connected"] else "gone"
    who = f"run {rank['run']}, rank {rank['rank']}, attempt {rank['attempt']}"
    say(f"\n{who}: {state} (pid {rank['pid']})")
    say(f"step {rank['step']}, counted by {rank['step_source']}")
    waiting = rank["connected"] and config_hash not in (rank["plan"], rank["rejected_plan"])
    coming = f"; {config_hash} follows at its next step" if waiting else ""
    say(f"config {rank['plan'] or 'none'} since step {rank['plan_step']}{coming}")
    if rank["rejected_plan"]:
        say(f"rejected config {rank['rejected_plan']}: {rank['rejected_because']}")
    say(
        f"{rank['records']} records, {rank['dropped']} dropped, {rank['queued_bytes']} bytes queued"
    )
    for name, condition in rank["frameworks"].items():
        if condition != "not imported":
            say(f"{name}: {condition}")
    for problem in rank["problems"]:
        say(f"problem: {problem}")
    if rank["probes"]:
        columns = ("name", "matched", "fired", "dropped", "note")
        print_table(("probe", *columns[1:]), ([p[c] for c in columns] for p in rank["probes"]))
