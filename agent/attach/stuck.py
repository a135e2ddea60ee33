"""Reads the stacks of processes that made no progress after `attach`, and stores a stall."""

import asyncio
import json
import os
import socket
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from debug_agent.agent.attach.targets import Target
from debug_agent.agent.config.loader import Loaded
from debug_agent.agent.daemon.launch import private_address
from debug_agent.agent.daemon.peers import Origin
from debug_agent.agent.daemon.server import serve
from debug_agent.agent.daemon.service import Service
from debug_agent.agent.daemon.stacks import Thread, read_threads
from debug_agent.diagnosis.hang.evidence import Stall

LOOKS = 8
LOOK_SECONDS = 0.15

_COMPUTING = ("/torch/", "/torch_xla/", "/jax/", "/tvm/")
_POLLING = ("/torch/utils/data/", "/torch/distributed/", "/torch/multiprocessing/")


class Sighting(NamedTuple):
    threads: list[Thread]
    """The main thread first. Empty if they cannot be read."""
    working_thread: Thread | None
    """A thread whose stack changed inside a framework. If set, the process is not stuck."""


def look_at(targets: Sequence[Target]) -> dict[Target, Sighting]:
    with ThreadPoolExecutor() as pool:
        return dict(zip(targets, pool.map(_look, targets), strict=True))


def store_stall(
    loaded: Loaded, run: str, sightings: Mapping[Target, Sighting], seconds: float
) -> None:
    """Stores the stall as a run of its own, so that a job which recovers is not marked faulty."""

    def ready(service: Service) -> None:
        for target, sighting in sightings.items():
            origin = Origin(os.urandom(16).hex(), socket.gethostname(), target.rank, time.time())
            service.record(run, origin, _event(sighting.threads, seconds, loaded.hash))
        service.stop_wanted.set()

    asyncio.run(serve(loaded, private_address(), ready, run))


def _look(target: Target) -> Sighting:
    looks = []
    for _ in range(LOOKS):
        if threads := read_threads(target.pid):  # a read can fail while the process moves
            looks.append(threads)
        time.sleep(LOOK_SECONDS)
    if not looks:
        return Sighting([], None)
    before = {thread.name: thread.frames for thread in looks[0]}
    moved = (t for look in looks[1:] for t in look if t.frames != before.get(t.name, t.frames))
    working = (t for t in moved if _computes(t.frames) or _computes(before[t.name]))
    holders = {next((t.name for t in look if t.owns_gil), None) for look in looks}
    # Any thread may hold the GIL for a moment.
    threads = [t._replace(owns_gil=holders == {t.name}) for t in looks[0]]
    return Sighting(sorted(threads, key=lambda thread: not thread.is_main), next(working, None))


def _computes(frames: list[str]) -> bool:
    inner = next((frame for frame in frames if any(part in frame for part in _COMPUTING)), "")
    return bool(inner) and not any(part in inner for part in _POLLING)


def _event(threads: list[Thread], seconds: float, config: str) -> dict[str, Any]:
    holder = next((thread for thread in threads if thread.owns_gil), None)
    computing = (thread for thread in threads if _computes(thread.frames))
    blamed, now = holder or next(computing, None) or next(iter(threads), None), time.time_ns()
    stall = Stall(
        silent=holder is not None or not threads,
        threads={thread.name: thread.frames for thread in threads},
        watched_seconds=seconds,
    )
    details = stall.details("stall")
    return {
        **{"step": 0, "seq": now, "time": now, "config": config},
        **{"kind": "rule", "cause": "attach", "count": 1, "details": json.dumps(details)},
        "frames": "\n".join(blamed.frames if blamed else ()),
        "message": f"no progress for {seconds:g} s" + "; it holds the GIL" * (holder is not None),
    }
