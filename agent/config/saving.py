"""Changes a config file so that a reader sees the old text or the new, and never a bad one."""

import fcntl
import json
import os
import shutil
import tempfile
import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from debug_agent.agent.config import limits
from debug_agent.agent.config.editing import unix
from debug_agent.agent.config.loader import Loaded, parse
from debug_agent.agent.config.plan import Planner
from debug_agent.agent.config.text import MAX_BYTES, read_text
from debug_agent.agent.errors import ConfigError


def rewrite(path: Path, edit: Callable[[str, dict[str, Any]], str]) -> Loaded:
    """Applies `edit(text, probes)` to the file. The old config may be invalid; the new must not."""
    read_text(path)  # raises a clear ConfigError if the file is unreadable
    try:
        real = path.resolve()
        with _one_at_a_time(real.parent):
            before, text = real.read_bytes(), read_text(path)
            encoding = json.detect_encoding(before)
            edited = edit(before.decode(encoding), _probes(path, text))
            loaded = _validated(path, edited, data := edited.encode(encoding))
            _replace(real, before, data)
    except OSError as error:
        raise ConfigError(
            f"cannot save {path}: {error.strerror}; the file and its directory must be writable"
        ) from None
    return loaded


def _probes(path: Path, text: str) -> dict[str, Any]:
    limits.check_text(path, text)
    with suppress(ValueError):
        if (document := tomllib.loads(text)) and isinstance(document.get("probe", {}), dict):
            return dict(document.get("probe", {}))
    return parse(path, text).config.probe  # raises a ConfigError that explains the problem


def _validated(path: Path, text: str, data: bytes) -> Loaded:
    try:
        if len(data) > MAX_BYTES:
            raise ConfigError(f"it is over {MAX_BYTES >> 10} KiB; use patterns to shorten it")
        Planner().plan(loaded := parse(path, unix(text)))
    except ConfigError as error:
        raise ConfigError(f"nothing was saved, since the result is not valid: {error}") from None
    return loaded


@contextmanager
def _one_at_a_time(directory: Path) -> Iterator[None]:
    """The lock is on the directory, since the file is replaced."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        with suppress(OSError):  # network file systems may have no locks
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _replace(real: Path, before: bytes, data: bytes) -> None:
    with real.open("r+b") as original:  # a rename would also replace a read-only file
        owner = os.fstat(original.fileno())
    descriptor, name = tempfile.mkstemp(prefix=".debug-agent-", dir=real.parent)
    draft = Path(name)
    try:
        with os.fdopen(descriptor, "wb") as file:
            for user, group in ((-1, owner.st_gid), (owner.st_uid, -1)):
                with suppress(PermissionError):
                    os.fchown(descriptor, user, group)
            shutil.copystat(real, draft)
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        if real.read_bytes() != before:
            raise ConfigError(f"nothing was saved, since {real} changed meanwhile; try again")
        draft.replace(real)
    finally:
        draft.unlink(missing_ok=True)
