"""Writes a request file for each process, makes the process read it, and collects the answers."""

import fcntl
import json
import os
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from debug_agent.agent.attach import inside
from debug_agent.agent.attach.calls import GDB_SECONDS, repeat_call, send_call
from debug_agent.agent.attach.targets import Target
from debug_agent.agent.errors import AgentError

POLL_SECONDS = 0.01
REPEAT_SECONDS = 2.0
WORK_SECONDS = 120.0
"""How long a process that has taken its request has to import debug-agent and answer."""


class Answer(NamedTuple):
    done: str = ""
    """"attached", "detached", "already attached" or "not attached"; empty with a refusal."""
    run: str = ""
    refusal: str = ""


def ask_all(
    targets: Sequence[Target], request: Mapping[str, str], wait: float
) -> dict[Target, Answer | None]:
    """The answer is None for a process that reached no safe point in time. Requests that were not
    taken are withdrawn, also on an interrupt, so that no process acts on them later."""
    with ExitStack() as stack:
        mailboxes = {target: stack.enter_context(_mailbox(target)) for target in targets}
        answers: dict[Target, Answer | None] = {}
        for target, mailbox in mailboxes.items():
            _post(mailbox, request, wait + GDB_SECONDS * len(targets))
            try:
                send_call(target)
            except (AgentError, OSError) as error:
                if _withdraw(mailbox):
                    answers[target] = Answer(refusal=str(error))
        deadline = time.monotonic() + wait
        for target, mailbox in mailboxes.items():
            if target not in answers:
                answers[target] = _await_answer(target, mailbox, deadline)
        return {target: answers[target] for target in targets}


@contextmanager
def _mailbox(target: Target) -> Iterator[Path]:
    folder = inside.mailbox_of(target.pid)
    folder.mkdir(mode=0o700, exist_ok=True)
    if not inside.is_private(folder):
        raise AgentError(f"{folder} is not a directory private to you; remove it")
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise AgentError(
                f"another `debug-agent attach` is at work on process {target.pid}; wait for it"
            ) from None
        try:
            for name in (inside.TAKEN, inside.ANSWER):  # left by an `attach` that was killed
                (folder / name).unlink(missing_ok=True)
            yield folder
        finally:
            _withdraw(folder)
            shutil.rmtree(folder, ignore_errors=True)
    finally:
        os.close(descriptor)


def _post(mailbox: Path, request: Mapping[str, str], seconds: float) -> None:
    """The request expires by itself, in case we are killed before we can withdraw it."""
    (draft := mailbox / "draft").write_text(
        json.dumps({**request, "expires": time.time() + seconds})
    )
    draft.rename(mailbox / inside.REQUEST)


def _withdraw(mailbox: Path) -> bool:
    """False if the process has taken the request."""
    with suppress(FileNotFoundError):
        (mailbox / inside.REQUEST).unlink()
        return True
    return False


def _await_answer(target: Target, mailbox: Path, deadline: float) -> Answer | None:
    repeat_at = time.monotonic() + REPEAT_SECONDS
    while not (file := mailbox / inside.ANSWER).exists():
        if not target.is_alive:
            return Answer(refusal="it has ended")
        if time.monotonic() >= deadline and _withdraw(mailbox):
            return None
        if time.monotonic() >= deadline + WORK_SECONDS:
            return Answer(refusal="it took the request, but has not answered; see `status`")
        if time.monotonic() >= repeat_at and (mailbox / inside.REQUEST).exists():
            repeat_call(target)
            repeat_at = time.monotonic() + REPEAT_SECONDS
        time.sleep(POLL_SECONDS)
    fields = json.loads(file.read_bytes())
    return Answer(*(fields.get(name, "") for name in Answer._fields))
