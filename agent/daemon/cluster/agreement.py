"""Decides at which step a run's ranks switch config, or respond to a firing.

The live node that has the lowest rank leads: it decides, and the others read its note. A node
whose leader stays silent for too long decides by itself, so nothing waits for ever.
"""

import logging
import time
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import TypeVar

from debug_agent.agent.config import schema
from debug_agent.agent.daemon.cluster.notes import Alarm, FiringVerdict, Note, Switch
from debug_agent.agent.daemon.cluster.pace import coming_step, is_paused
from debug_agent.agent.daemon.peers import Peer

log = logging.getLogger("debug_agent")

MAX_SWITCHES = 16
MAX_VERDICTS = 64
LOCAL_SHARE = 0.4
"""The fraction of `[cluster] margin` used when all ranks are on this node, since the decision then
need not pass through the store."""
GATHER_SECONDS = 5.0
"""How long to wait for a run's other nodes. It is bounded, as some ranks may never attach."""

Decision = TypeVar("Decision", Switch, FiringVerdict)


class Agreement:
    def __init__(self, run: str, node: str) -> None:
        self.switches: tuple[Switch, ...] = ()
        self.verdicts: tuple[FiringVerdict, ...] = ()
        self.alarms: dict[Alarm, float] = {}
        """This node's alarms that have no verdict yet, with the time at which each was raised."""
        self.peers: Sequence[Peer] = ()
        """This node's attached ranks."""
        self.others: Sequence[Note] = ()
        """The notes of the other live nodes."""
        self._run = run
        self._node = node
        self._began = time.monotonic()
        self._wanted = ("", 0.0)

    @property
    def ranks(self) -> set[int]:
        return {peer.report.identity.rank for peer in self.peers}

    @property
    def world_size(self) -> int:
        return max((peer.report.world_size for peer in self.peers), default=0)

    @property
    def spans_nodes(self) -> bool:
        return len(self.ranks) < self.world_size

    @property
    def leader(self) -> str:
        claims = [(min(note.ranks), note.node) for note in self.others if note.ranks]
        claims += [(rank, self._node) for rank in self.ranks]
        return min(claims, default=(0, self._node))[1]

    @property
    def has_all_ranks(self) -> bool:
        return len(self.ranks.union(*(note.ranks for note in self.others))) >= self.world_size

    @property
    def gathering(self) -> bool:
        return not self.has_all_ranks and time.monotonic() - self._began < GATHER_SECONDS

    def is_solo(self, peer: Peer) -> bool:
        return peer.report.world_size == 1 or (not peer.report.world_size and len(self.ranks) < 2)

    def merge_notes(self, notes: Iterable[Note], dead_after: float) -> None:
        notes = list(notes)
        self.others = [
            note
            for note in notes
            if note.node != self._node and time.time() - note.time < dead_after
        ]
        self.switches = _merge(self.switches, (n.switches for n in notes), MAX_SWITCHES)
        self.verdicts = _merge(self.verdicts, (n.verdicts for n in notes), MAX_VERDICTS)

    def raise_alarm(self, alarm: Alarm) -> None:
        same = any((own.rule, own.step) == (alarm.rule, alarm.step) for own in self.alarms)
        if not same and len(self.alarms) < MAX_VERDICTS:
            self.alarms[alarm] = time.monotonic()

    def note(self, config: str) -> Note:
        return Note(
            node=self._node,
            time=time.time(),
            step=max((peer.report.step for peer in self.peers), default=0),
            ranks=tuple(sorted(self.ranks)),
            config=config,
            waiting=self._waits_for(config),
            alarms=tuple(self.alarms),
            switches=self.switches,
            verdicts=self.verdicts,
        )

    def decide_switch(self, config: str, settings: schema.Cluster) -> None:
        leads, latest = self.leader == self._node, self._latest_switch()
        if latest is not None and latest.config == config:
            self._wanted = ("", 0.0)
            # If training has paused, the agreed step is now far off, so choose an earlier step.
            paused = leads and all(map(is_paused, self.peers)) and self._is_awaited(latest)
            if paused and self._coming_step(settings) + 1 < latest.from_step:
                self._switch(config, settings)
            return
        asked = leads and any(note.waiting and note.config == config for note in self.others)
        if not (self._waits_for(config) or asked):
            self._wanted = ("", 0.0)
            return
        if self._wanted[0] != config:
            self._wanted = (config, time.monotonic())
        behind = [note.node for note in self.others if note.ranks and note.config != config]
        waited = time.monotonic() - self._wanted[1]
        if leads and not behind and not self.gathering:
            if not self.has_all_ranks:
                log.warning("run %r: some of its ranks may miss config %s", self._run, config)
            self._switch(config, settings)
        elif waited > settings.wait * (1 if leads else 2):
            silent = ", ".join(behind) or "its other nodes"
            log.warning("run %r: config %s goes ahead without %s", self._run, config, silent)
            self._switch(config, settings)

    def decide_verdicts(self, settings: schema.Cluster, *, leaving: bool = False) -> list[Alarm]:
        """Makes a verdict for each alarm that is due, and returns those alarms."""
        leads = self.leader == self._node and not self.gathering
        due = [
            alarm
            for alarm, since in self.alarms.items()
            if leads or leaving or time.monotonic() - since > settings.dead_after
        ]
        due += [alarm for note in self.others for alarm in note.alarms if leads]
        answered = []
        for alarm in sorted(due, key=lambda alarm: (alarm.step, alarm.rank)):
            if not self._is_answered(alarm):
                verdict = FiringVerdict(
                    time=max(_next_decision_time(self.verdicts), alarm.started),
                    from_step=max(self._coming_step(settings), alarm.step + 1),
                    **alarm.model_dump(include={"rule", "step", "site", "message", "sharded"}),
                )
                self.verdicts = (*self.verdicts, verdict)[-MAX_VERDICTS:]
                answered.append(alarm)
        self.alarms = {a: since for a, since in self.alarms.items() if not self._is_answered(a)}
        return answered

    def _is_answered(self, alarm: Alarm) -> bool:
        return any(verdict.answers(alarm) for verdict in self.verdicts)

    def _waits_for(self, config: str) -> bool:
        return any(peer.plan not in ("", config) and not self.is_solo(peer) for peer in self.peers)

    def _is_awaited(self, switch: Switch) -> bool:
        return any(peer.report.plan != switch.config for peer in self.peers)

    def _latest_switch(self) -> Switch | None:
        """The latest config switch, unless it was decided before these processes started."""
        started = min((peer.hello.started for peer in self.peers), default=0)
        return self.switches[-1] if self.switches and self.switches[-1].time >= started else None

    def _switch(self, config: str, settings: schema.Cluster) -> None:
        step = self._coming_step(settings)
        switch = Switch(time=_next_decision_time(self.switches), config=config, from_step=step)
        self.switches = (*self.switches, switch)[-MAX_SWITCHES:]
        log.info("run %r: config %s is for step %d", self._run, config, step)

    def _coming_step(self, settings: schema.Cluster) -> int:
        seconds = settings.margin * (1 if self.spans_nodes else LOCAL_SHARE)
        own = coming_step(self.peers, 0 if all(map(self.is_solo, self.peers)) else seconds)
        return max([own, *(note.step + 1 for note in self.others if note.ranks)])


def _next_decision_time(earlier: Sequence[Decision]) -> float:
    """The current time, or just after the last decision if another node's clock is ahead. Decisions
    are ordered by time, so a new decision must sort last."""
    return max(time.time(), earlier[-1].time + 1e-3 if earlier else 0)


def _merge(
    own: Sequence[Decision], heard: Iterable[Sequence[Decision]], keep: int
) -> tuple[Decision, ...]:
    by_time: dict[float, Decision] = {known.time: known for known in chain(own, *heard)}
    return tuple(by_time[moment] for moment in sorted(by_time)[-keep:])
