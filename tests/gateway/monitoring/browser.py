"""Headless Chromium, and ways to read the dashboard in it."""

import shutil
from contextlib import asynccontextmanager

import pytest
from playwright.async_api import expect

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]
IN_A_BROWSER = [
    pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH"),
    pytest.mark.asyncio(loop_scope="module"),
]
expect.set_options(timeout=30_000)


def is_problem(line):
    return line.type == "error" and "Failed to load" not in line.text  # As for a 401.


@asynccontextmanager
async def opened(browser, url, width=1280, **options):
    """A page that must raise no error, break no policy, and ask only the gateway for anything."""
    page = await browser.new_page(viewport={"width": width, "height": 800}, **options)
    problems, asked = [], []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda line: is_problem(line) and problems.append(line.text))
    page.on("request", lambda request: asked.append(request.url))
    response = await page.goto(url)
    assert response.headers["content-security-policy"].startswith("default-src 'none'")
    yield page
    await page.close()
    assert not problems
    assert all(each.startswith(url) for each in asked)


def figure(page, title):
    return page.locator("#totals .card", has_text=title).locator(".figure")


async def find(page, by, text):
    await page.get_by_label("Look up by").select_option(by)
    await page.get_by_label("What to find").fill(text)
    await page.get_by_role("button", name="Find").click()
