"""The files of one store, in a directory or behind an fsspec URL. Paths are relative to it."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import IO

import fsspec

from debug_agent.agent.errors import StoreError
from debug_agent.agent.store.location import is_local
from debug_agent.protos.runs import digest


class Files:
    def __init__(self, url: str) -> None:
        self.url = url
        self.is_local = is_local(url)
        if self.is_local:  # fsspec would read "::" in a directory's name as a chain of URLs
            self.fs, self._root = fsspec.filesystem("file"), url
            return
        try:
            self.fs, self._root = fsspec.url_to_fs(url, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise StoreError(
                f"cannot open {url}: {error}; for s3://, install ml-debug-agent[s3]"
            ) from None

    def full(self, path: str) -> str:
        return f"{self._root}/{path}"

    def exists(self, path: str) -> bool:
        return bool(self.fs.exists(self.full(path)))

    def names(self, directory: str) -> list[str]:
        """Sorted; none if the directory does not exist."""
        with suppress(FileNotFoundError, NotADirectoryError):
            if self.is_local:
                return sorted(os.listdir(self.full(directory)))  # noqa: PTH208
            found = self.fs.ls(self.full(directory), detail=False)
            return sorted(name.rstrip("/").rpartition("/")[2] for name in found)
        return []

    def sizes(self, directory: str) -> dict[str, int]:
        with suppress(FileNotFoundError):
            found = self.fs.ls(self.full(directory), detail=True)
            return {entry["name"].rpartition("/")[2]: entry["size"] for entry in found}
        return {}

    def open(self, path: str) -> IO[bytes]:
        file: IO[bytes] = self.fs.open(self.full(path), "rb")
        return file

    def read(self, path: str) -> bytes:
        return bytes(self.fs.cat_file(self.full(path)))

    def remove(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self.fs.rm_file(self.full(path))

    def staging(self, node: str) -> Path:
        """Where a node prepares files. For a directory it is inside, so that a rename publishes."""
        if self.is_local:
            return Path(self.full("incoming"), node)
        name = f"debug-agent-staging-{os.getuid()}-{digest(self.url + node)}"
        return Path(tempfile.gettempdir(), name)

    def publish(self, staged: Path, path: str) -> None:
        """Moves a finished file into place, durably: a reader sees all of it or none."""
        if not self.is_local:
            self.fs.put_file(str(staged), self.full(path))
            staged.unlink()
            return
        target = Path(self.full(path))
        target.parent.mkdir(parents=True, exist_ok=True)
        _sync(staged)
        staged.replace(target)
        with suppress(OSError):  # some network file systems refuse it for a directory
            _sync(target.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
