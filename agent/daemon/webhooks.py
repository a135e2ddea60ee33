"""Posts firings. A webhook's URL is a secret, so no message here shows any part of it."""

import asyncio
import base64
import http.client
import json
import logging
import urllib.error
import urllib.request
from collections.abc import Mapping
from functools import partial
from urllib.parse import unquote, urlsplit

from debug_agent.agent.daemon.blocking import in_background

log = logging.getLogger("debug_agent")

ANSWER_SECONDS = 5.0
PAUSES = (1.0, 5.0, 25.0)
"""Seconds between tries. Only a failed connection is retried, so no post arrives twice."""
MAX_PENDING = 32


class Webhooks:
    def __init__(self) -> None:
        self.failures: dict[str, str] = {}
        """An error message for each rule whose last post failed."""
        self._pending: set[asyncio.Task[None]] = set()

    def post(self, rule: str, url: str, payload: Mapping[str, object]) -> None:
        if len(self._pending) >= MAX_PENDING:
            self._failed(rule, f"{MAX_PENDING} earlier posts are still under way")
            return
        task = asyncio.create_task(self._post(rule, url, json.dumps(payload).encode()))
        self._pending.add(task)
        task.add_done_callback(self._pending.discard)

    async def finish(self) -> None:
        if self._pending:
            await asyncio.wait(self._pending, timeout=ANSWER_SECONDS)

    async def _post(self, rule: str, url: str, body: bytes) -> None:
        for pause in (*PAUSES, None):
            try:
                async with asyncio.timeout(2 * ANSWER_SECONDS):
                    await in_background(partial(_send, url, body))
            except urllib.error.HTTPError as error:
                self._failed(rule, f"the server answered {error.code}")
            except urllib.error.URLError as error:
                self._failed(rule, f"no connection ({type(error.reason).__name__})")
                if pause is not None:
                    await asyncio.sleep(pause)
                    continue
            except (OSError, ValueError, http.client.HTTPException) as error:
                self._failed(rule, f"no answer ({type(error).__name__})")
            else:
                self.failures.pop(rule, None)
            return

    def _failed(self, rule: str, why: str) -> None:
        self.failures[rule] = f"the webhook of rule {rule!r} failed: {why}"
        log.error("%s", self.failures[rule])


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: object, **__: object) -> None:
        return None


def _send(url: str, body: bytes) -> None:
    parts, headers = urlsplit(url), {"Content-Type": "application/json"}
    if parts.username is not None:
        login = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
        headers["Authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
        url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
    request = urllib.request.Request(url, body, headers)
    urllib.request.build_opener(_NoRedirects).open(request, timeout=ANSWER_SECONDS).close()
