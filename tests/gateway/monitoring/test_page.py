"""The dashboard in headless Chromium."""

import shutil
from contextlib import asynccontextmanager

import pytest
import pytest_asyncio
from playwright.async_api import async_playwright, expect

from carpool.workflows.simulator import Simulator
from tests.gateway.monitoring.traffic import MARKUP, SECRET
from tests.rigs.cluster import CHAT, Cluster, chat

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]
pytestmark = [
    pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH"),
    pytest.mark.asyncio(loop_scope="module"),
]
expect.set_options(timeout=30_000)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)
        yield browser
        await browser.close()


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


async def test_it_shows_the_run_and_a_hot_key_leads_to_its_flight(browser, mixed):
    async with opened(browser, mixed.cluster.url) as page:
        await expect(figure(page, "Requests")).to_have_text(str(mixed.results.total()))
        await expect(figure(page, "Provider calls")).to_have_text(str(mixed.provider.stats.calls))
        await expect(page.locator("#totals")).to_contain_text(f"{sum(mixed.tokens)} used")
        await expect(page.locator("#cluster")).to_contain_text("2 workers")
        await expect(page.locator("#chart .calls").first).to_be_visible()
        await expect(page.locator("#routes")).to_contain_text("of 60,000")
        await expect(page.locator("#unshared")).to_contain_text("The workload ci would share it")

        await page.get_by_role("button", name=mixed.popular[:10]).click()
        await expect(page.locator("#found")).to_contain_text("12 waiters")
        await page.get_by_label("Time span").select_option(label="Last hour")
        await expect(page.locator("#step")).to_have_text("Each bar is 1 min")


async def test_markup_in_a_caller_id_stays_text(browser, mixed):
    async with opened(browser, mixed.cluster.url) as page:
        await expect(page.locator("#dead-letters")).to_contain_text(MARKUP)
        await find(page, "caller", MARKUP)
        await expect(page.locator("#found")).to_contain_text(f"refused from {MARKUP}")

        await expect(page.locator("main img, main b:text-is('boss')")).to_have_count(0)
        assert await page.evaluate("() => window.ran") is None
        assert SECRET not in await page.content()


async def test_it_fits_a_phone_and_follows_the_colour_scheme(browser, mixed):
    async with opened(browser, mixed.cluster.url, width=340, color_scheme="dark") as page:
        await find(page, "id", mixed.throttled.headers["x-request-id"])
        await expect(page.locator("#found")).to_contain_text("throttled 429")

        assert await page.evaluate("() => document.documentElement.scrollWidth") <= 340
        await expect(page.locator("body")).to_have_css("background-color", "rgb(16, 19, 24)")


async def test_from_the_admin_key_through_the_first_request_to_a_stopped_gateway(
    browser, kafka, tmp_path, monkeypatch
):
    monkeypatch.setenv("ACME_KEY", "acme-key")
    monkeypatch.setenv("ADMIN_KEY", "admin-key")
    keys = {"tenants": {"acme": {"api_key_env": "ACME_KEY"}}}
    keys["gateway"] = {"admin_key_env": "ADMIN_KEY"}
    async with (
        Simulator() as provider,
        Cluster(kafka, provider.url, tmp_path, route={"rpd": 1}, **keys) as cluster,
        opened(browser, cluster.url) as page,
    ):
        field = page.get_by_label("Admin key")
        await field.fill("acme-key")
        async with page.expect_response("**/dashboard/state*") as answer:
            await field.press("Enter")
        assert (await answer.value).status == 401
        await expect(page.locator("main")).to_be_hidden()

        await field.fill("admin-key")
        await field.press("Enter")
        await expect(page.locator("#chart")).to_contain_text("No requests in this time")
        await expect(page.locator("#totals")).to_contain_text("Set [prices]")
        await expect(field).to_be_hidden()

        await cluster.post(CHAT, chat("hello"), {"authorization": "Bearer acme-key"})
        await expect(figure(page, "Requests")).to_have_text("1")
        await expect(page.locator("#routes")).to_contain_text("Spent for today")

        await cluster.gateways.pop().stop()
        await expect(page.get_by_role("status")).to_have_text("The gateway is not answering.")
