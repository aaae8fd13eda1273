"""A page in the system's headless Chromium, which reaches nothing but this machine.

    with open_page() as page:                                   # not inside an `async def` test
    with open_page(viewport={"width": 375, "height": 700}) as page:

An exception that the page's scripts do not catch fails the test.
"""

import os
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.support.programs import require

TIMEOUT_MS = 60_000  # generous, for a loaded machine
FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
]


@contextmanager
def open_page(**context_options):
    """Takes the options of Playwright's `Browser.new_context`."""
    chromium = require("chromium", "apt-get install chromium")
    expect.set_options(timeout=TIMEOUT_MS)
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(
            executable_path=chromium,
            args=FLAGS,
            chromium_sandbox=os.geteuid() != 0,  # as root it will not start with one
        ) as browser,
    ):
        context = browser.new_context(**context_options)
        context.set_default_timeout(TIMEOUT_MS)
        errors = []
        context.on("weberror", lambda event: errors.append(event.error))
        yield context.new_page()
        assert not errors
