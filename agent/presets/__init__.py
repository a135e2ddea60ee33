"""Starting configs for `debug-agent init`, a TOML file each. A file's first line says what it is
for. No two have a section in common, so that any of them can be joined."""

from collections.abc import Iterable
from pathlib import Path

NAMES = ("nan", "recompiles", "drift", "timing")

_HEAD = """\
# Edit this file while the run goes on: a change takes effect between two steps.
# `debug-agent sites` lists what can be probed; `debug-agent check FILE` validates an edit.

[store]
url = "runs"                    # relative to this file, or s3://bucket/prefix
"""


def purpose(name: str) -> str:
    return _read(name).partition("\n")[0].removeprefix("# ")


def config(names: Iterable[str]) -> str:
    return "\n".join([_HEAD, *map(_read, dict.fromkeys(names))])


def _read(name: str) -> str:
    return Path(__file__).with_name(f"{name}.toml").read_text(encoding="utf-8")
