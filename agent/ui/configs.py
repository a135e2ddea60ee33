"""The configs that a run used, read from the store's copies, and what an edit changed."""

import json
import tomllib
from contextlib import suppress

from debug_agent.agent.store import layout
from debug_agent.agent.store.reader import Store
from debug_agent.agent.ui.runs import Json


def load(store: Store, config_hash: str | None) -> Json | None:
    """None if the store has no readable copy."""
    if config_hash and config_hash.isalnum():
        with suppress(FileNotFoundError, ValueError):
            return tomllib.loads(store.files.read(layout.config_file(config_hash)).decode())
    return None


def changes(before: Json, after: Json, prefix: str = "") -> list[str]:
    """A line for each section or key that was added, removed or changed."""
    lines = []
    for key in before | after:
        name, old, new = prefix + key, before.get(key), after.get(key)
        if _holds_sections(old) or _holds_sections(new) or type(old) is type(new) is dict:
            lines += changes(_section(old), _section(new), f"{name}.")
        elif old is None:
            lines.append(f"added {name}: {as_text(new)}")
        elif new is None:
            lines.append(f"removed {name}")
        elif as_text(old) != as_text(new):
            lines.append(f"{name}: {as_text(old)} → {as_text(new)}")
    return lines


def as_text(value: object) -> str:
    if isinstance(value, dict):
        pairs = (f"{key} = {as_text(inner)}" for key, inner in value.items())
        return ", ".join(pairs) or "the defaults"
    return json.dumps(value, ensure_ascii=False, default=str)


def _section(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def _holds_sections(value: object) -> bool:
    """True for `probe`, which holds `[probe.a]` and `[probe.b]`."""
    inner = _section(value).values()
    return bool(inner) and all(isinstance(each, dict) for each in inner)
