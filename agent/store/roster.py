"""The agents that write to a store. Each rewrites a status file there as its heartbeat."""

import logging
import time

from google.protobuf import json_format

from debug_agent.agent.store.files import Files
from debug_agent.agent.store.layout import AGENTS
from debug_agent.protos import wire_pb2 as wire

log = logging.getLogger("debug_agent.store")

MAX_DEPARTED = 32


def path_of(node: str) -> str:
    return f"{AGENTS}/{node}.json"


def entry(status: wire.Status) -> tuple[str, bytes]:
    brief = wire.Status()
    brief.CopyFrom(status)
    departed = [process for process in status.processes if not process.connected]
    del brief.processes[:]
    brief.processes.extend(departed[-MAX_DEPARTED:] + [p for p in status.processes if p.connected])
    text = json_format.MessageToJson(brief, preserving_proto_field_name=True, indent=None)
    return path_of(status.node), text.encode()


def read_roster(files: Files) -> dict[str, wire.Status]:
    """Each agent's status, by file path. A damaged file is logged and skipped."""
    found = {}
    for path in (f"{AGENTS}/{name}" for name in files.names(AGENTS)):
        try:
            text = files.read(path).decode()
            found[path] = json_format.Parse(text, wire.Status(), ignore_unknown_fields=True)
        except FileNotFoundError:
            continue
        except (json_format.ParseError, UnicodeError):
            log.warning("skipping the damaged file %s/%s", files.url, path)
    return found


def is_alive(status: wire.Status) -> bool:
    return time.time() - status.time <= status.dead_after
