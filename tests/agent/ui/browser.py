"""A real Chromium, and `debug-agent ui` for it to look at."""

import os
import shutil
import subprocess
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.harness import COMMAND, PATIENCE

NAMES = ("chromium", "chromium-browser", "google-chrome")

expect.set_options(timeout=PATIENCE * 1000 / 3)


@contextmanager
def chromium():
    """The one that `make test` has found or fetched, or else Playwright's own."""
    found = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, NAMES)), None)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=found, args=["--disable-gpu", "--disable-quic"]
        )
        yield browser
        browser.close()


def serve(agent, *arguments):
    """Returns the page's URL. `agent.close()` ends the server."""
    server = agent.spawn([COMMAND, "ui", "--port", "0", *arguments], stdout=subprocess.PIPE)
    line = server.stdout.readline()
    assert line.startswith("http://127.0.0.1:"), line
    return line.split()[0]
