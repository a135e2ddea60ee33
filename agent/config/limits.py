"""Rejects an oversized config early, before parsing or expanding it becomes expensive."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from debug_agent.agent.config import globs
from debug_agent.agent.config.braces import TooLarge
from debug_agent.agent.config.fields import strings
from debug_agent.agent.config.lines import TOKENS, Key, KeyLines
from debug_agent.agent.config.schema import MAX_PROBES
from debug_agent.agent.errors import ConfigError
from debug_agent.protos.tables import MAX_MESSAGE_BYTES

MAX_DEPTH = 8
"""The deepest nesting of a dotted key or of brackets. No valid config needs over five."""
MAX_PLAN_BYTES = MAX_MESSAGE_BYTES // 4
TOO_MANY_NAMES = "its braces give too many names; use * instead"

_SITE_PATTERNS = ("match", "exclude", "arm")
_FLAT_PATTERNS = ("type", "op", "runs")


def check_text(path: Path | str, text: str) -> None:
    """Rejects deep nesting, since tomllib's time and memory are quadratic in a key's depth."""
    dots, brackets, before = 0, 0, ""
    for token in TOKENS.finditer(text):
        if (mark := token[0]) == ".":
            # Dots after "=" are part of a value. If it lacks quotes, tomllib's message is better.
            dots += before != "="
        elif mark[0] not in "\"'":
            dots, before = 0, mark
            brackets += (mark in "[{") - (mark in "]}")
        if dots >= MAX_DEPTH or brackets > MAX_DEPTH:
            line = text.count("\n", 0, token.start()) + 1
            remedy = "put a name that holds dots in quotes" if dots else "check its brackets"
            raise ConfigError(
                f"{path}:{line}: this nests too deeply, over {MAX_DEPTH} levels; {remedy}"
            )


def check_document(path: Path | str, text: str, document: dict[str, Any]) -> None:
    """Checks sizes before validation expands every pattern. Other errors are left to pydantic."""
    for kind in ("probe", "rule"):
        if (count := len(_table(document.get(kind)))) > MAX_PROBES:
            raise ConfigError(
                f"{path}: there are {count} {kind}s, and at most "
                f"{MAX_PROBES} are allowed; one {kind} can have many patterns"
            )
    size = 0
    for key, value in _patterns(document):
        try:
            size += globs.regex_size(strings(value), sites=key[-1] in _SITE_PATTERNS)
        except TooLarge as error:
            name = ".".join(part[:100] for part in key)
            raise ConfigError(f"{path}:{KeyLines(text).find(key)}: {name}: {error}") from None
        except ValueError:
            continue
        if size > MAX_PLAN_BYTES:
            raise ConfigError(f"{path}: {TOO_MANY_NAMES}")


def _patterns(document: dict[str, Any]) -> Iterator[tuple[Key, object]]:
    sections: dict[Key, object] = {("compile",): document.get("compile")}
    for kind in ("probe", "rule"):
        sections |= {(kind, name): keys for name, keys in _table(document.get(kind)).items()}
    for section, keys in sections.items():
        for key, value in _table(keys).items():
            if key in (*_SITE_PATTERNS, *_FLAT_PATTERNS):
                yield (*section, key), value


def _table(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
