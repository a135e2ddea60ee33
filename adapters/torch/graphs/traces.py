"""Reads the stack trace of an fx node, which tracers write as traceback text or as JSON."""

import json
import re
from typing import NamedTuple

MAX_TRACE_CHARS = 1 << 18
MAX_FRAMES = 256

_HEAD = 'File "'
_TAIL = re.compile(r"(\d{1,9})(?:, in (.*))?")


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    code: str


def parse_frames(stack_trace: str | None) -> list[Frame]:
    """Outermost first. Drops unreadable frames, and the outer frames beyond `MAX_FRAMES`."""
    if not isinstance(stack_trace, str):
        return []
    text = stack_trace[-MAX_TRACE_CHARS:].strip()
    frames = _from_json(text) if text.startswith(("[", "{")) else None
    return (_from_text(text) if frames is None else frames)[-MAX_FRAMES:]


def _from_text(text: str) -> list[Frame]:
    frames: list[Frame] = []
    awaits_code = False
    for line in map(str.strip, text.split("\n")):
        file, _, tail = line.removeprefix(_HEAD).rpartition('", line ')
        if file and line.startswith(_HEAD) and (found := _TAIL.fullmatch(tail)):
            frames.append(Frame(file, int(found[1]), found[2] or "", ""))
            awaits_code = True
        elif awaits_code:
            frames[-1] = frames[-1]._replace(code=line)
            awaits_code = False
    return frames


def _from_json(text: str) -> list[Frame] | None:
    try:
        entries = json.loads(text)
    except (ValueError, RecursionError):
        return None
    if isinstance(entries, dict):
        entries = entries.get("frames") or entries.get("items") or [entries]
    if not isinstance(entries, list):
        return []
    return [frame for entry in entries if (frame := _from_entry(entry)) is not None]


def _from_entry(entry: object) -> Frame | None:
    """An object with the fields of `traceback.FrameSummary` or of `Frame`, or a list of them."""
    if isinstance(entry, list):
        entry = dict(zip(Frame._fields, entry, strict=False))
    if not isinstance(entry, dict):
        return None

    def text(*keys: str) -> str:
        return next((entry[key] for key in keys if isinstance(entry.get(key), str)), "")

    file, line = text("filename", "file"), entry.get("lineno", entry.get("line"))
    if not file or type(line) is not int or not 0 <= line < 10**9:
        return None
    return Frame(file, line, text("name", "function"), text("code", "context", "line").strip())
