"""Where a store is. Importing this loads no storage library."""

import os
import posixpath
from pathlib import Path


def is_local(url: str) -> bool:
    return "://" not in url


def resolve(url: str, base: Path | str) -> str:
    """An absolute path for a local store, and any other URL as it is. `base` may be a URL."""
    url = url.removeprefix("file://")
    if not is_local(url):
        return url.rstrip("/")
    url = os.path.expanduser(url)  # noqa: PTH111
    if isinstance(base, str) and not url.startswith("/"):
        scheme, _, directory = base.partition("://")
        return f"{scheme}://{posixpath.normpath(f'{directory}/{url}')}"
    return os.path.abspath(Path(base, url))  # noqa: PTH100  (keeps links)


def check_no_keys(url: str) -> None:
    """A store's URL is logged and shown, so it must hold nothing secret."""
    rest = url.partition("://")[2]
    if not url.startswith("file://") and ("?" in rest or ":" in rest.rpartition("@")[0]):
        raise ValueError(
            "a URL must not hold keys or options; set them in the environment, as "
            "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL"
        )
