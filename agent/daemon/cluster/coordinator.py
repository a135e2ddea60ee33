"""Keeps a `RunCoordinator` for each attached run, and decides which plans to send to a process."""

import asyncio
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from debug_agent.agent.config.rules import Rule
from debug_agent.agent.daemon.cluster.agreement import Agreement
from debug_agent.agent.daemon.cluster.run import Node, RunCoordinator
from debug_agent.agent.daemon.decode import Rows
from debug_agent.agent.daemon.peers import Origin, Peer
from debug_agent.protos import wire_pb2 as wire

log = logging.getLogger("debug_agent")

RESTART_SECONDS = 1.0


@dataclass
class SentPlans:
    """What has already been sent on one connection."""

    switch_time: float = 0.0
    last: tuple[object, ...] = ()


class Coordinator:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._runs: dict[str, RunCoordinator] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def problems(self) -> list[str]:
        return [
            *self._node.webhooks.failures.values(),
            *(
                f"run {name!r}: rank_drift judged {run.drift.unjudged} steps without some ranks"
                for name, run in self._runs.items()
                if run.drift.unjudged
            ),
        ]

    def observe(self, run: str, origin: Origin, tables: Mapping[str, Rows]) -> None:
        if "events" in tables or "fingerprints" in tables:
            self._run(run).observe(origin, tables)

    def attached(self, peer: Peer) -> None:
        """Called when a process reports a new run, rank or world size."""
        self._run(peer.report.identity.run).poke()
        peer.wake()

    def config_changed(self) -> None:
        for run in self._runs.values():
            run.poke()
        for peer in self._node.peers:
            peer.wake()

    def plans(self, peer: Peer, sent: SentPlans) -> Iterator[wire.Plan]:
        """The plans that `peer` has not been sent yet, in order."""
        reloader, agreement = self._node.reloader, None
        if run := self._runs.get(peer.report.identity.run):
            run.find_peers()
            agreement = run.agreement
        if not peer.plan or (agreement.is_solo(peer) if agreement else not peer.hello.plan):
            peer.plan, peer.from_step = reloader.loaded.hash, None
        elif agreement is not None:
            switches = [s for s in agreement.switches if s.time >= peer.hello.started]
            if not sent.switch_time:  # after a reconnect, resume from the peer's current plan
                had = [n for n, switch in enumerate(switches) if switch.config == peer.plan]
                switches = switches[had[-1] if had else 0 :]
            for switch in switches:
                if switch.time > sent.switch_time and switch.config in reloader.known:
                    sent.switch_time = switch.time
                    peer.plan, peer.from_step = switch.config, switch.from_step
                    yield from self._if_new(peer, sent, agreement)
        yield from self._if_new(peer, sent, agreement)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*(run.sync_once(leaving=True) for run in self._runs.values()))

    def _if_new(
        self, peer: Peer, sent: SentPlans, agreement: Agreement | None
    ) -> Iterator[wire.Plan]:
        if (known := self._node.reloader.known.get(peer.plan)) is None:
            return  # an earlier agent sent this plan; the peer keeps it until the next switch
        loaded, plan = known
        verdicts = [
            verdict
            for verdict in (agreement.verdicts if agreement else ())
            if verdict.time >= peer.hello.started
            and (rule := loaded.config.rule.get(verdict.rule))
            and (verdict.sharded or _concerns_all_ranks(rule))
        ]
        if sent.last != (now := (peer.plan, peer.from_step, verdicts)):
            sent.last = now
            firings = [wire.Firing(**v.model_dump(exclude={"time", "sharded"})) for v in verdicts]
            message = wire.Plan(from_step=peer.from_step, firings=firings)
            message.MergeFrom(plan)
            yield message

    def _run(self, name: str) -> RunCoordinator:
        if name not in self._runs:
            self._runs[name] = RunCoordinator(name, self._node)
            self._tasks.add(task := asyncio.create_task(self._follow(name)))
            task.add_done_callback(self._tasks.discard)
        return self._runs[name]

    async def _follow(self, name: str) -> None:
        run = self._runs[name]
        while True:
            try:
                await run.follow()
            except Exception:  # a bug here must not stop the run from receiving later edits
                log.exception("run %r could not be coordinated; trying again", name)
                await asyncio.sleep(RESTART_SECONDS)
                continue
            if not run.find_peers():
                del self._runs[name]
                return


def _concerns_all_ranks(rule: Rule) -> bool:
    """Whether every rank must respond to a firing. "dump" counts only for `rank_drift`, which the
    agent evaluates; for other rules, the process that fired dumps by itself, unless it has only a
    shard."""
    responses = {"enable", "stop", "dump"} if rule.when == "rank_drift" else {"enable", "stop"}
    return not responses.isdisjoint(rule.then)
