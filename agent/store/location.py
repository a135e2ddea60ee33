"""Where a store is. Importing this loads no storage library."""

import os
from pathlib import Path


def is_local(url: str) -> bool:
    return "://" not in url


def resolve(url: str, base: Path) -> str:
    """An absolute path for a local store, and any other URL as it is."""
    url = url.removeprefix("file://")
    if not is_local(url):
        return url.rstrip("/")
    return os.path.abspath(base / os.path.expanduser(url))  # noqa: PTH100, PTH111  (keeps links)
