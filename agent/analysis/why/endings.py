"""How each rank ended, and which of many dead ranks died first."""

import re
from datetime import timedelta

from debug_agent.agent.analysis.liveness import State, silent_hosts, state_of
from debug_agent.agent.analysis.why.run import Row, RunReader, parsed
from debug_agent.protos.processes import line_of, user_line

MEMORY_STEPS = 10

_LOST_A_PEER = re.compile(
    r"(?i)gloo/transport|\bnccl (error|communicator)|^Dist(Backend|Network|Store)Error"
    r"|coordination service"
)
_TIMED_OUT = re.compile(r"(?i)timed out|timeout|DEADLINE_EXCEEDED")
_MEMORY = f"""
    SELECT step, max(host_bytes) AS host_bytes, max(device_bytes) AS device_bytes FROM processes
    WHERE event = 'memory' AND attempt = ? AND rank = ?
    GROUP BY step ORDER BY max(time) DESC, step DESC LIMIT {MEMORY_STEPS}
"""
_SUMMARY = ("rank", "attempt", "state", "step", "exception", "signal", "exit_code")


def summary(process: Row) -> Row:
    return {key: process[key] for key in _SUMMARY}


def is_dead(process: Row) -> bool:
    """Ctrl-C is the user's own choice, and so no fault."""
    return process["state"] in ("crashed", "killed") and process["signal"] != "SIGINT"


def failed_in_a_collective(process: Row) -> bool:
    text = f"{process['exception']}: {process['message']}"
    return process["state"] == "crashed" and _LOST_A_PEER.search(text) is not None


def timed_out(process: Row) -> bool:
    return failed_in_a_collective(process) and bool(_TIMED_OUT.search(process["message"] or ""))


def first_death(run: RunReader) -> Row | None:
    """The first crash or kill, as a fault."""
    if (first := _first_to_die(run.processes)) is None:
        return None
    others = [p for p in run.processes if p["attempt"] == first["attempt"] and p is not first]
    fault = _fault(run, first)
    fault["died_later"] = [process["rank"] for process in others if is_dead(process)]
    fault["left_before"] = [summary(process) for process in _left_before(first, others)]
    if others and _only_follows(first, others):
        fault["doubts"].append("a peer may have caused this error, but none reported a reason")
    for host in silent_hosts(run.store, run.name):
        if host != first["host"]:
            fault["doubts"].append(f"{host}'s agent is silent; a rank may have died there first")
    return fault | {"sure": not fault["doubts"]}


def _first_to_die(processes: list[Row]) -> Row | None:
    if not (dead := sorted(filter(is_dead, processes), key=lambda p: (p["attempt"], p["time"]))):
        return None
    peers = [process for process in processes if process["attempt"] == dead[0]["attempt"]]
    dead = [process for process in dead if process["attempt"] == dead[0]["attempt"]]
    suspects = [process for process in dead if not _only_follows(process, peers)]
    # A launcher sends SIGTERM to the other ranks once one has died.
    unprompted = [p for p in suspects if p["signal"] != "SIGTERM" or p is dead[0]]
    return (unprompted or suspects or dead)[0]


def _only_follows(process: Row, peers: list[Row]) -> bool:
    """Whether the process probably died only because a peer did. A rank often notices a peer's
    death before that peer, or its agent, has reported it."""
    explained = timed_out(process) or _left_before(process, peers)
    return failed_in_a_collective(process) and not explained


def _left_before(process: Row, peers: list[Row]) -> list[Row]:
    """The peers that exited normally while this process still needed them for a collective."""
    if not failed_in_a_collective(process):
        return []
    # A rank may close its connections some time before it reports that it has finished.
    latest = process["time"] + timedelta(seconds=2)
    return [peer for peer in peers if peer["state"] == "finished" and peer["time"] < latest]


def _fault(run: RunReader, process: Row) -> Row:
    frames = (process["frames"] or "").splitlines()
    crashed, site = process["state"] == "crashed", process["site"]
    phase = "forward" if site else None
    if any("/torch/autograd/" in frame for frame in frames):
        phase = "backward"
    message = ": ".join(filter(None, (process["exception"], process["message"])))
    doubts = []
    if not (crashed or process["signal"]):
        doubts.append("the agent did not see the signal; the launcher's log or `dmesg` may name it")
    if frames and not crashed:
        doubts.append("the stack was taken in that step, but up to 30 s before the end")
    return {
        **{key: process[key] for key in ("step", "rank", "site", "attempt", "seq", "time")},
        "kind": "crash" if crashed else "killed",
        "phase": phase,
        "source": line_of(frames[0]) if frames else None,
        "message": message if crashed else process["signal"] or "it ended without reporting why",
        "exception": process["exception"],
        "signal": process["signal"],
        "inputs": parsed(process["inputs"], list),
        "frames": frames,
        "memory": run.rows(_MEMORY, process["attempt"], process["rank"])[::-1],
        "memory_limit": process["limit_at_start"],
        "dumps": [],
        "dump_files": [],
        "doubts": doubts,
    }


def notices(run: RunReader, run_state: State) -> list[Row]:
    """Endings that are no fault, but worth a line: Ctrl-C, a non-zero exit, a silent agent."""
    found = []
    for process in run.processes:
        where = {key: process[key] for key in ("rank", "step", "attempt")}
        who = f"Rank {process['rank']}"
        if process["signal"] == "SIGINT":
            cause = f"{who} was interrupted by SIGINT (Ctrl-C) at step {process['step']}."
            line = user_line((process["frames"] or "").splitlines())
            found.append({"kind": "interrupted", "cause": cause, "user_source": line, **where})
        elif process["state"] == "finished" and process["exit_code"]:
            cause = f"{who} exited with code {process['exit_code']} at step {process['step']}."
            found.append({"kind": "exit", "cause": cause, **where})
    if run_state == "lost":
        cause = "An agent fell silent while ranks were attached, so nothing says how they ended."
        found.append({"kind": "lost", "cause": cause})
    elif hosts := ", ".join(silent_hosts(run.store, run.name)):
        cause = f"The agent of {hosts} is dead or cut off, so its latest records are missing."
        found.append({"kind": "lost", "cause": cause})
    return [{"user_source": None} | notice for notice in found]


def state(run: RunReader) -> State:
    """The state of the processes in `run.scope`."""
    return state_of(run.store, run.name, *outcome(run))


def outcome(run: RunReader) -> tuple[set[str], str]:
    """The processes' states, and that of the first to die: the arguments of `state_of`."""
    first = _first_to_die(run.processes)
    return {process["state"] for process in run.processes}, first["state"] if first else ""
