"""Whether a run is still going, and if not, how it ended."""

from collections.abc import Collection
from typing import Literal

from debug_agent.agent.store import layout, roster
from debug_agent.agent.store.ledger import read_ledgers
from debug_agent.agent.store.reader import Store

State = Literal["live", "finished", "crashed", "killed", "lost", "ended"]


def state_of(store: Store, run: str, ranks: Collection[str] = (), first_death: str = "") -> State:
    """`ranks` has the last `event` in the table `processes` for each rank of the latest attempt.

    A run is "lost" if an agent's heartbeat stopped while one of the run's ranks was attached. It
    has "ended" if the store does not say how, as when the agent was stopped first.
    """
    has_ended = bool(ranks) and "began" not in ranks
    # An agent's status may be some seconds old, so a rank's own report of its end wins.
    state: State = "ended" if has_ended else _by_heartbeats(store, run)
    if state != "live" and (death := first_death or ("killed" if "killed" in ranks else "")):
        return "killed" if death == "killed" else "crashed"
    return "finished" if has_ended else state


def silent_hosts(store: Store, run: str) -> list[str]:
    """The hosts whose agent's heartbeat stopped while one of the run's ranks was attached."""
    dead = [a for a in roster.read_roster(store.files).values() if not roster.is_alive(a)]
    attached = [(a.host, p.report.identity.run) for a in dead for p in a.processes if p.connected]
    return sorted({host for host, name in attached if name == run})


def _by_heartbeats(store: Store, run: str) -> State:
    agents = roster.read_roster(store.files)
    state: State = "ended"
    for node, ledger in read_ledgers(store.files, layout.run_directory(run)).items():
        if (agent := agents.get(roster.path_of(node))) is None:
            continue  # an agent that is stopped removes its status
        ranks = [process for process in agent.processes if process.report.identity.run == run]
        # A run that has just begun is in the store before it is in its agent's next status.
        just_begun = not ranks and agent.time < ledger.updated
        if just_begun or any(rank.connected for rank in ranks):
            if roster.is_alive(agent):
                return "live"
            state = "lost"
    return state
