import sys
import time
from typing import TYPE_CHECKING, Annotated, Any

import typer

from debug_agent.agent.cli.agents import absent, find_agent, find_nodes, has_run
from debug_agent.agent.cli.options import AsJson
from debug_agent.agent.cli.output import is_terminal, print_json, print_table, say
from debug_agent.agent.errors import AgentError

if TYPE_CHECKING:
    from google.protobuf.message import Message

    from debug_agent.protos import wire_pb2 as wire

WATCH_SECONDS = 1.0
LATEST_RUNS = 5
_CLEAR_SCREEN = "\x1b[H\x1b[J"


def status(
    run: Annotated[
        str | None,
        typer.Option(
            "--run",
            metavar="NAME",
            help="Only this run, which may be that of a private agent. Default: all.",
        ),
    ] = None,
    everywhere: Annotated[
        bool, typer.Option("--all", help="Every node that writes to the store.")
    ] = False,
    store: Annotated[
        str | None,
        typer.Option(
            "--store",
            metavar="URL",
            help="Like --all, but needs no agent on this node. It adds the state and last counts "
            f"of the {LATEST_RUNS} latest runs, or of --run.",
        ),
    ] = None,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Keep it up to date.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show the agent, its config, and what each probe and rule is doing on each rank.

    With --watch, --json prints one object a line, whenever something has changed.
    """
    shown = None
    while True:
        try:
            now = _all_nodes(store, run) if everywhere or store else _this_node(run)
        except AgentError as error:
            if shown is None:
                raise
            now = {"error": str(error)}  # the agent may be restarting
        if (timeless := now | {"time": None}) != shown:
            shown = timeless
            _show(now, as_json, watch)
        if not watch:
            return
        time.sleep(WATCH_SECONDS)


def _this_node(run: str | None) -> dict[str, Any]:
    found = find_agent(run)
    if found is None:
        raise absent()
    if run is not None and not has_run(found, run):
        known = ", ".join(sorted({p.report.identity.run for p in found.processes})) or "none"
        raise AgentError(f"no agent on this node knows a run {run!r}; known runs: {known}")
    return describe(found, None if run == found.run else run)


def _all_nodes(store: str | None, run: str | None) -> dict[str, Any]:
    from debug_agent.agent.store.roster import is_alive

    url, found = find_nodes(store, run)
    found = [node for node in found if run is None or has_run(node, run)]
    nodes = [describe(node, run) | {"alive": is_alive(node)} for node in found]
    nodes.sort(key=lambda node: (node["host"] or "", node["node"]))
    stored = {"runs": _stored_runs(url, run, nodes)} if store else {}
    if run is not None and not (nodes or stored.get("runs")):
        raise AgentError(f"no node of {url} knows a run {run!r}; leave out --run to see all")
    return {"store": url, "nodes": nodes} | stored


def _stored_runs(url: str, run: str | None, nodes: list[dict[str, Any]]) -> list[dict[str, Any]]:
    from debug_agent.agent.analysis.runs import last_counts, list_runs
    from debug_agent.agent.store.reader import open_store

    store = open_store(url)
    names = [name for name in store.runs() if run in (None, name)][-LATEST_RUNS:]
    attached = [rank for node in nodes for rank in node["ranks"] if rank["connected"]]
    found = []
    for row in list_runs(store, names):
        is_over = row["state"] not in ("live", "lost")
        live = [] if is_over else [rank for rank in attached if rank["run"] == row["run"]]
        found.append(row | last_counts(store, row["run"], live))
    return found


def _show(described: dict[str, Any], as_json: bool, watch: bool) -> None:
    if as_json:
        print_json(described, indent=None if watch else 2)
        return
    if watch and is_terminal(sys.stdout):
        print(end=_CLEAR_SCREEN, flush=True)
    elif watch:
        say(f"--- {time.strftime('%H:%M:%S')}")
    if "error" in described:
        say(described["error"])
    elif "nodes" in described:
        _print_nodes(described)
        for run in described.get("runs", ()):
            _print_run(run)
    else:
        _print(described)


def describe(found: "wire.Status", run: str | None) -> dict[str, Any]:
    described = _fields(found)
    ranks = []
    for process in described.pop("processes"):
        report, hello = process.pop("report"), process.pop("hello")
        del report["life"]
        ranks.append(report.pop("identity") | {"host": hello["host"], "pid": hello["pid"]})
        ranks[-1] |= process | report
    ranks.sort(key=lambda rank: (rank["connected"], rank["run"], rank["rank"], rank["attempt"]))
    return described | {"ranks": [rank for rank in ranks if run in (None, rank["run"])]}


def _fields(message: "Message") -> dict[str, Any]:
    """A message as a dict. Unlike protobuf's JSON, int64 stays a number, and "" becomes None."""

    def convert(value: Any) -> Any:
        if hasattr(value, "DESCRIPTOR"):
            return _fields(value)
        if isinstance(value, str | bytes | int | float):
            return None if value == "" else value
        if hasattr(value, "items"):
            return {key: convert(inner) for key, inner in sorted(value.items())}
        return [convert(inner) for inner in value]

    def is_unset(field: Any) -> bool:
        return bool(field.containing_oneof) and not message.HasField(field.name)

    return {
        field.name: None if is_unset(field) else convert(getattr(message, field.name))
        for field in message.DESCRIPTOR.fields
    }


def _print_nodes(cluster: dict[str, Any]) -> None:
    """A line for each node, then whatever needs attention: there may be a thousand ranks."""
    say(f"store   {cluster['store']}")
    if not cluster["nodes"]:
        say("\nNo agent writes to it now.")
        return
    rows = []
    remarks: list[str] = []
    for node in cluster["nodes"]:
        state = "alive" if node["alive"] else f"DEAD for {time.time() - node['time']:.0f} s"
        attached = [rank for rank in node["ranks"] if rank["connected"]]
        for run in sorted({rank["run"] for rank in attached}) or [None]:
            ranks = [rank for rank in attached if rank["run"] == run]
            numbers = ",".join(str(rank["rank"]) for rank in ranks)
            step = min((rank["step"] for rank in ranks), default=None)
            dropped = sum(rank["dropped"] for rank in ranks)
            fired = sum(rule["fired"] for rank in ranks for rule in rank["rules"])
            rows.append(
                (node["host"], state, node["config_hash"], run, numbers, step, dropped, fired)
            )
        said = [node["config_error"], node["store_error"], *node["problems"]]
        said += (f"rank {r['rank']}: {line}" for r in attached for line in _rank_problems(r))
        remarks += (f"{node['host']}: {line}" for line in said if line)
    print_table(("node", "state", "config", "run", "ranks", "step", "dropped", "firings"), rows)
    for remark in remarks:
        say(remark)


def _print_run(run: dict[str, Any]) -> None:
    say(f"\nrun {run['run']}: {run['state']}, steps {run['steps']}, ranks {run['ranks']}")
    columns = ("name", "ranks", "matched", "fired", "dropped", "note")
    for kind in ("probe", "rule"):
        if own := [e | {"ranks": ",".join(map(str, e["ranks"]))} for e in run[f"{kind}s"]]:
            print_table((kind, *columns[1:]), ([entry[c] for c in columns] for entry in own))


def _rank_problems(rank: dict[str, Any]) -> list[str]:
    lines = []
    if rank["missed_step"] is not None:
        lines.append(
            f"missed step {rank['missed_step']}, which config {rank['plan']} was meant for"
        )
    if rank["rejected_plan"]:
        lines.append(f"rejected config {rank['rejected_plan']}: {rank['rejected_because']}")
    return lines + [f"problem: {problem}" for problem in rank["problems"]]


def _print(agent: dict[str, Any]) -> None:
    say(f"agent   {agent['address']} (pid {agent['pid']}, version {agent['version']})")
    say(f"config  {agent['config_path']} ({agent['config_hash']})")
    if agent["config_error"]:
        say(f"        the last edit was refused: {agent['config_error']}")
    say(f"store   {agent['store']}")
    if agent["store_error"]:
        say(f"        {agent['store_error']}")
    for problem in agent["problems"]:
        say(f"problem: {problem}")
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
    agreed = rank["from_step"] is not None and rank["from_step"] > rank["plan_step"]
    when = "once its ranks agree on a step" if rank["world_size"] > 1 else "at its next step"
    when = f"at step {rank['from_step']}" if agreed and rank["from_step"] >= rank["step"] else when
    coming = f"; {config_hash} follows {when}" if waiting else ""
    say(f"config {rank['plan'] or 'none'} since step {rank['plan_step']}{coming}")
    say(
        f"{rank['records']} records, {rank['dropped']} dropped, {rank['queued_bytes']} bytes queued"
    )
    for name, condition in rank["frameworks"].items():
        if condition != "not imported":
            say(f"{name}: {condition}")
    for line in _rank_problems(rank):
        say(line)
    columns = ("name", "matched", "fired", "dropped", "note")
    for kind in ("probe", "rule"):
        if own := rank[f"{kind}s"]:
            print_table((kind, *columns[1:]), ([entry[c] for c in columns] for entry in own))
