"""The Chromium on PATH, driven by Playwright."""

import shutil
from contextlib import asynccontextmanager
from unittest import mock

from playwright.async_api import Error, Locator, async_playwright

DESKTOP = {"width": 1280, "height": 800}
PHONE = {"width": 375, "height": 720}

_NOTE_REFUSALS = """addEventListener("click", event => {
    window.refusedButton = event.defaultPrevented ? event.target.closest("button") : null;
})"""
_TAKE_WARNING = """() => {
    const next = window.refusedButton?.nextElementSibling;
    window.refusedButton = null;
    return next?.matches(".missed") ? next.textContent : "";
}"""


def _heeding_warnings(act):
    """The console refuses a button that has just moved, and says to try again.

    The page can change between any check and the click, so no wait rules that out. A locator names its
    button and cannot have missed, so it does as it is told. Tests of the refusal use `page.mouse`.
    """

    async def heeding(locator, *arguments, **options):
        was_replaced = False
        while True:
            await act(locator, *arguments, **options)
            try:
                warning = await locator.page.evaluate(_TAKE_WARNING)
            except Error:
                # It has left the page.
                return
            if not warning:
                return
            if "taken the place" in warning:
                assert not was_replaced, "one such warning must be enough"
                was_replaced = True

    return heeding


@asynccontextmanager
async def chromium(**context_options):
    """A browser context: one profile, whose pages are its tabs."""
    # The headless shell is the same engine without the browser's own windows, and opens a page much faster.
    program = shutil.which("chromium-headless-shell") or shutil.which("chromium")
    assert program, "chromium is not on PATH; run scripts/install-browser"
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program, args=["--disable-gpu"])
        try:
            context = await browser.new_context(**{"viewport": DESKTOP} | context_options)
            await context.add_init_script(_NOTE_REFUSALS)
            # The first route takes a moment to reach an open page, and a request may slip past it meanwhile.
            await context.route("**/never-requested", lambda route: route.abort())
            heeding = {name: _heeding_warnings(getattr(Locator, name)) for name in ("click", "press")}
            with mock.patch.multiple(Locator, **heeding):
                yield context
        finally:
            await browser.close()
