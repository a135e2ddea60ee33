"""Coordinates one run on this node: a loop that reads the board, decides, and writes a note."""

import asyncio
import json
import logging
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from debug_agent.agent.config import schema
from debug_agent.agent.daemon.cluster.agreement import Agreement
from debug_agent.agent.daemon.cluster.board import Board
from debug_agent.agent.daemon.cluster.drift import DriftDetector
from debug_agent.agent.daemon.cluster.fingerprints import (
    RankFingerprints,
    RepeatCounter,
    decode_page,
    encode_page,
    group_fingerprints,
)
from debug_agent.agent.daemon.cluster.notes import Alarm, Note
from debug_agent.agent.daemon.decode import Rows
from debug_agent.agent.daemon.heartbeat import BEATS
from debug_agent.agent.daemon.ingest import Ingest
from debug_agent.agent.daemon.peers import Origin, Peer, Peers
from debug_agent.agent.daemon.reload import Reloader
from debug_agent.agent.daemon.webhooks import Webhooks
from debug_agent.agent.store.writer import StoreWriter
from debug_agent.protos.runs import digest

log = logging.getLogger("debug_agent")

TICK_SECONDS = 0.2
IDLE_TICK_SECONDS = 2.0
PAGE_SECONDS = 1.0
MAX_TEXT_CHARS = 1 << 14


@dataclass(frozen=True)
class Node:
    """The parts of this agent that a run's loop works with."""

    store: StoreWriter
    reloader: Reloader
    peers: Peers
    ingest: Ingest
    webhooks: Webhooks


class RunCoordinator:
    def __init__(self, name: str, node: Node) -> None:
        self.agreement = Agreement(name, node.store.node)
        self.drift = DriftDetector()
        self._repeats = RepeatCounter()
        self._name = name
        self._node = node
        self._board = Board(node.store, name)
        self._poked = asyncio.Event()
        self._sync_lock = asyncio.Lock()
        self._written: Note | None = None
        self._announced: object = None
        self._shared = False
        """Whether the run has ever had ranks on other nodes."""
        self._world_size = 0
        self._listed = self._paged = -float("inf")
        self._active = time.monotonic()

    @property
    def _settings(self) -> schema.Cluster:
        return self._node.reloader.loaded.config.cluster

    @property
    def _has_remote_ranks(self) -> bool:
        return self._shared and (self.agreement.spans_nodes or not self.agreement.peers)

    @property
    def _is_idle(self) -> bool:
        """True if there is nothing to read or decide until the next `poke`."""
        config, agreement = self._node.reloader.loaded.hash, self.agreement
        is_behind = any(peer.report.plan != config for peer in agreement.peers)
        return not (self._has_remote_ranks or is_behind or agreement.alarms or self.drift)

    def poke(self) -> None:
        self._poked.set()

    def find_peers(self) -> Sequence[Peer]:
        agreement = self.agreement
        agreement.peers = [
            peer
            for peer in self._node.peers
            if peer.connections and peer.report.identity.run == self._name
        ]
        if agreement.peers:
            self._active, self._world_size = time.monotonic(), agreement.world_size
            self._shared |= agreement.spans_nodes
        return agreement.peers

    def observe(self, origin: Origin, tables: Mapping[str, Rows]) -> None:
        if (events := tables.get("events")) is not None:
            for row in events.where("kind", "rule"):
                self._handle_alarm(_alarm_from_event(events, row, origin))
        if (fingerprints := tables.get("fingerprints")) is not None:
            self.find_peers()
            self.drift.add(group_fingerprints(fingerprints, origin, self._repeats))
            self._judge(self._settings.wait)

    async def follow(self) -> None:
        """The main loop. It outlasts the last local rank, as other nodes may still send alarms."""
        while time.monotonic() - self._active < 2 * self._settings.wait:
            self._poked.clear()
            await asyncio.shield(self.sync_once())
            with suppress(TimeoutError):
                async with asyncio.timeout(IDLE_TICK_SECONDS if self._is_idle else TICK_SECONDS):
                    await self._poked.wait()
        await self.sync_once(leaving=True)
        await self._board.remove_pages(0)

    async def sync_once(self, *, leaving: bool = False) -> None:
        async with self._sync_lock:
            await self._read_board(leaving)
            await self._exchange_fingerprints(leaving)
            self.find_peers()
            agreement, config = self.agreement, self._node.reloader.loaded.hash
            agreement.decide_switch(config, self._settings)
            answered = agreement.decide_verdicts(self._settings, leaving=leaving)
            self._wake_if_decided()
            await self._write_note(leaving)
            for alarm in answered:  # after the note is written, so that a restart does not repost
                self._post(alarm)

    async def _read_board(self, leaving: bool) -> None:
        """Only the leader lists the board at every turn: a listing costs more than a read."""
        self.find_peers()
        agreement, age = self.agreement, time.monotonic() - self._listed
        if self._has_remote_ranks or (agreement.alarms and age == float("inf")):
            leads = agreement.leader == self._node.store.node
            if leads or leaving or agreement.gathering or age > self._settings.dead_after / BEATS:
                if await self._board.read_all():
                    self._listed = time.monotonic()
            else:
                await self._board.read(agreement.leader)
        agreement.merge_notes(self._board.notes.values(), self._settings.dead_after)

    async def _write_note(self, leaving: bool) -> None:
        note, before = self.agreement.note(self._node.reloader.loaded.hash), self._written
        elsewhere = self._has_remote_ranks
        if not (elsewhere or note.verdicts or before):
            return
        if leaving:
            note = note.model_copy(update={"time": 0.0})
        same = before and note == before.model_copy(update={"time": note.time, "step": note.step})
        fresh = before and note.time - before.time < self._settings.dead_after / BEATS
        if (leaving or not same or (elsewhere and not fresh)) and await self._board.write(note):
            self._written = note

    async def _exchange_fingerprints(self, leaving: bool) -> None:
        rules = self._node.reloader.loaded.config.rule.values()
        in_use = self.drift or any(rule.when == "rank_drift" for rule in rules)
        if self.agreement.others and (leaving or time.monotonic() - self._paged > PAGE_SECONDS):
            self._paged = time.monotonic()
            if self._is_judge and in_use:
                await self._board.read_pages()
            elif not self._is_judge and (sheets := self.drift.take(self._is_own)):
                page = await asyncio.to_thread(encode_page, sheets)
                if not await self._board.write_page(page):
                    self.drift.add(sheets)
            await self._board.remove_pages(self._settings.wait)
        while self._board.pages:
            self.drift.add(await asyncio.to_thread(decode_page, self._board.pages.popleft()))
        self._judge(0 if leaving else self._settings.wait)

    @property
    def _is_judge(self) -> bool:
        """Whether this node compares the fingerprints: the live node whose name sorts first does.
        The leader would not do, since it changes when a rank ends, before its last steps are
        compared."""
        return all(self._node.store.node < note.node for note in self.agreement.others)

    def _is_own(self, sheet: RankFingerprints) -> bool:
        return self._node.peers.get(sheet.stamp.origin.stream) is not None

    def _judge(self, patience: float) -> None:
        if not self._is_judge:
            self.drift.drop_excess()
            return
        find_rule, verdicts = self._node.reloader.find_rule, self.agreement.verdicts
        for stamp, alarm in self.drift.judge(find_rule, self._world_size, verdicts, patience):
            event = alarm.model_dump(include={"step", "config", "site", "message", "details"})
            event |= {"kind": "rule", "cause": alarm.rule, "seq": stamp.seq}
            self._node.ingest.record(self._name, stamp.origin, event | {"time": stamp.time * 1e9})
            self._handle_alarm(alarm)

    def _handle_alarm(self, alarm: Alarm) -> None:
        if (rule := self._node.reloader.find_rule(alarm.rule, alarm.config)) is None:
            return
        if "log" in rule.then:
            # A process logs its own firings, and under `run` it shares the terminal with us.
            level = logging.WARNING if rule.when == "rank_drift" else logging.INFO
            log.log(level, "%s", self._describe(alarm))
        needs_verdict = alarm.sharded or {"enable", "stop", "webhook"}.intersection(rule.then)
        if needs_verdict or rule.when == "rank_drift":
            self.agreement.raise_alarm(alarm)
            self.poke()

    def _post(self, alarm: Alarm) -> None:
        rule = self._node.reloader.find_rule(alarm.rule, alarm.config)
        if rule is None or rule.webhook is None:
            return
        payload = alarm.model_dump(exclude={"started", "details", "sharded"}) | {
            "id": digest(json.dumps([self._name, alarm.rule, alarm.step])),
            "run": self._name,
            "when": rule.when,
            "details": _parse(alarm.details),
            "text": self._describe(alarm),
        }
        self._node.webhooks.post(alarm.rule, rule.webhook, payload)

    def _describe(self, alarm: Alarm) -> str:
        where = f"run {self._name!r} rank {alarm.rank} step {alarm.step}"
        return f"rule {alarm.rule!r} fired in {where}: {alarm.message}"

    def _wake_if_decided(self) -> None:
        decided = (self.agreement.switches, self.agreement.verdicts)
        if decided != self._announced:
            self._announced = decided
            for peer in self.agreement.peers:
                peer.wake()


def _alarm_from_event(events: Rows, row: int, origin: Origin) -> Alarm:
    def text(column: str) -> str:
        return str(events.value(column, row) or "")[:MAX_TEXT_CHARS]

    details = _parse(text("details"))
    return Alarm(
        rule=text("cause"),
        step=max(events.value("step", row) or 0, 0),
        config=text("config"),
        rank=origin.rank,
        host=origin.host,
        started=origin.started,
        site=text("site"),
        message=text("message"),
        details=text("details"),
        sharded=isinstance(details, dict) and details.get("sharded") is True,
    )


def _parse(details: str) -> object:
    try:
        return json.loads(details, parse_constant=str)
    except (ValueError, RecursionError):
        return None
