"""Waits for the ranks to apply an edit of the config, and explains why a rank has not."""

import socket
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from debug_agent.agent.cli.agents import ask, local_addresses
from debug_agent.agent.errors import AgentError
from debug_agent.protos.address import Address

if TYPE_CHECKING:
    from debug_agent.protos import wire_pb2 as wire

POLL_SECONDS = 0.1

State = Literal["applied", "waiting", "rejected", "gone"]


@dataclass(frozen=True)
class Answer:
    """One rank's response to an edit. `rank` is None if the edit got no further than the agent."""

    state: State
    detail: str
    run: str | None = None
    rank: int | None = None
    step: int | None = None


class FollowingAgent:
    """An agent that follows the edited config file, with its status from before the edit."""

    def __init__(self, address: Address, before: "wire.Status") -> None:
        self._address = address
        self._before = before
        self._attached = {p.hello.stream for p in before.processes if p.connected}
        self._loaded = False

    def answers(self, config_hash: str, probe: str) -> list[Answer]:
        agent = f"the agent at {self._address.text}"
        try:
            status = ask(self._address)
        except AgentError as error:
            return [Answer("waiting", str(error))]
        if status is None:
            return [Answer("gone", f"{agent} has stopped")]
        if status.config_hash == config_hash:
            self._loaded = True
            processes = (
                p for p in status.processes if p.connected or p.hello.stream in self._attached
            )
            answers = [_answer(process, config_hash, probe) for process in processes]
            return sorted(answers, key=lambda answer: (answer.run, answer.rank))
        if self._loaded:
            return [
                Answer("gone", f"{agent} has since loaded a later edit; see `debug-agent status`")
            ]
        if status.config_error:
            # An unchanged error may still refer to the file as it was before the edit.
            state: State = (
                "waiting" if status.config_error == self._before.config_error else "rejected"
            )
            return [Answer(state, f"{agent} refuses the file: {status.config_error}")]
        return [Answer("waiting", f"{agent} has not loaded this edit")]


def followers(path: Path) -> list[FollowingAgent]:
    found = {}
    for address in local_addresses(own_too=True):
        with suppress(AgentError, OSError):
            status = ask(address)
            if status and is_on_this_host(status) and path.samefile(status.config_path):
                found[status.pid] = FollowingAgent(address, status)
    return list(found.values())


def is_on_this_host(status: "wire.Status") -> bool:
    return status.address.startswith("unix:") or status.host == socket.gethostname()


def wait(ask_all: Callable[[], list[Answer]], seconds: float) -> Iterator[list[Answer]]:
    """Polls and yields the answers, until none is `waiting` or the time is up."""
    deadline = time.monotonic() + seconds
    while True:
        yield (answers := ask_all())
        if all(answer.state != "waiting" for answer in answers) or time.monotonic() >= deadline:
            return
        time.sleep(POLL_SECONDS)


def _answer(process: "wire.Process", config_hash: str, probe: str) -> Answer:
    report = process.report
    who = (report.identity.run, report.identity.rank)
    if report.plan == config_hash:
        own = next((p for p in report.probes if p.name == probe), None)
        detail = "" if own is None else f"sites matched so far: {own.matched}"
        if own is not None and own.note:
            detail += f"; {own.note}"
        return Answer("applied", detail, *who, report.plan_step)
    if report.rejected_plan == config_hash:
        return Answer("rejected", report.rejected_because, *who, report.step)
    if not process.connected:
        return Answer("gone", "the process has ended or lost its connection", *who, report.step)
    detail = f"an edit takes effect between steps, and this rank is still in step {report.step}"
    return Answer("waiting", detail, *who, report.step)
