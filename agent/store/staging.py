"""A node's private directory for files that are not finished yet."""

import itertools
import shutil
from pathlib import Path

from debug_agent.agent.store.files import Files


class Staging:
    def __init__(self, files: Files, node: str) -> None:
        self._files = files
        self._directory = files.staging(node)
        self._numbers = itertools.count()
        self.clear()  # what a killed agent left was never acknowledged, and will be sent again

    def new_path(self) -> Path:
        self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        return self._directory / str(next(self._numbers))

    def put(self, path: str, data: bytes) -> None:
        """Publishes a small file."""
        staged = self.new_path()
        try:
            staged.write_bytes(data)
            self._files.publish(staged, path)
        finally:
            staged.unlink(missing_ok=True)

    def clear(self) -> None:
        shutil.rmtree(self._directory, ignore_errors=True)
