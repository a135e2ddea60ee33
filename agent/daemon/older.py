"""Serves adapters that are older than the agent. They refuse a plan with an unknown action."""

from collections.abc import Iterable

from debug_agent.agent.config.schema import Config
from debug_agent.agent.daemon.peers import Peer
from debug_agent.protos import wire_pb2 as wire


def plan_for(peer: Peer, plan: wire.Plan) -> wire.Plan:
    """The plan, with statistics in place of histograms if the process makes none."""
    if peer.hello.makes_histograms:
        return plan
    reduced = wire.Plan()
    reduced.CopyFrom(plan)
    for probe in reduced.probes:
        actions = ["stats" if action == "histogram" else action for action in probe.actions]
        probe.actions[:] = dict.fromkeys(actions)
    return reduced


def problems(peers: Iterable[Peer], config: Config) -> list[str]:
    """A message for `status` about each histogram that `plan_for` has left out."""
    old = [peer for peer in peers if peer.connections and not peer.hello.makes_histograms]
    return [
        f"probe {name!r} gives statistics but no histograms in {peer}, whose debug-agent is "
        "older; install the agent's version there"
        for name, probe in config.probe.items()
        if "histogram" in probe.actions
        for peer in old
    ]
