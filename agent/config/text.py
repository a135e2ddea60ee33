"""Reads a config from a file or URL, in any common Unicode encoding and with any line endings."""

import io
import json
import re
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from debug_agent.agent.errors import ConfigError, StoreError

if TYPE_CHECKING:
    from debug_agent.agent.store.files import Files

MAX_BYTES = 256 << 10


def locate(path: Path | str) -> Path | str:
    """Returns a str for a URL and a Path for a file. Restores the slash that Path drops from
    `://`."""
    found = re.fullmatch(r"([a-z][a-z0-9]+):/+(.+)", str(path))
    if found is None or Path(path).exists():
        return Path(path)
    return Path("/", found[2]) if found[1] == "file" else f"{found[1]}://{found[2]}"


def read_text(path: Path | str) -> str:
    """The text without a byte order mark, and with Unix line ends."""
    data = _read_file(path) if isinstance(path, Path) else _read_object(path)
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path} is over {MAX_BYTES >> 10} KiB; use patterns to shorten it")
    encoding = json.detect_encoding(data)  # by the byte order mark, or else by NUL bytes
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding).read()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}:{line}: this is not UTF-8; save the file as UTF-8") from None
    if "\0" in text or encoding.endswith(("-le", "-be")):
        raise ConfigError(f"{path} holds NUL bytes, as UTF-16 does; save it as UTF-8")
    return text


def _read_file(path: Path) -> bytes:
    try:
        if path.exists() and not path.is_file():
            raise ConfigError(f"{path} is not a regular file; name the TOML file itself")
        with path.open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}; check the path") from None


def _read_object(url: str) -> bytes:
    directory, _, name = url.rpartition("/")
    try:
        return _files(directory).read(name, MAX_BYTES + 1)
    except FileNotFoundError:
        raise ConfigError(f"cannot read {url}: there is no such object; check the URL") from None
    except OSError as error:
        raise ConfigError(f"cannot read {url}: {error}; check the endpoint and keys") from None
    except StoreError as error:
        raise ConfigError(str(error)) from None


@lru_cache(maxsize=4)
def _files(directory: str) -> "Files":
    from debug_agent.agent.store.files import Files

    return Files(directory)
