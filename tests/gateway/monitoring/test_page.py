"""The dashboard in headless Chromium."""

import asyncio
import signal
import time

import pytest
from playwright.async_api import expect

from carpool.schemas.events import wire
from carpool.transport.broker import Broker
from carpool.workflows.simulator import Simulator
from tests.gateway.monitoring.browser import IN_A_BROWSER, figure, find, opened
from tests.gateway.monitoring.traffic import MARKUP, SECRET, flight, write_audit
from tests.rigs.cluster import CHAT, Cluster, chat

pytestmark = IN_A_BROWSER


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
        await expect(page.get_by_role("status")).to_contain_text("The gateway is not answering.")


async def test_with_no_admin_key_it_says_what_to_set_and_offers_no_form(
    browser, kafka, tmp_path, monkeypatch
):
    monkeypatch.setenv("ACME_KEY", "acme-key")
    tenants = {"acme": {"api_key_env": "ACME_KEY"}}
    async with (
        Simulator() as provider,
        Cluster(kafka, provider.url, tmp_path, tenants=tenants) as cluster,
        opened(browser, cluster.url) as page,
    ):
        await expect(page.get_by_role("status")).to_contain_text("Set gateway.admin_key_env")
        await expect(page.get_by_label("Admin key")).to_be_hidden()


@pytest.mark.long
async def test_a_day_is_what_audit_says_and_outlasts_a_reload_and_outages_are_told_apart(
    browser, tmp_path
):
    with Broker(tmp_path / "kafka", auth=False, brief=True) as broker:
        async with (
            Simulator() as provider,
            Cluster(broker.address, provider.url, tmp_path, gateways=0) as cluster,
        ):
            gateway, now = await cluster.add_gateway(process=True), time.time()
            ages_s = (86_400 + 300, 86_400 - 300, 86_400 - 1000, 100)
            await write_audit(cluster, [wire.encode(flight(n, now - n)) for n in ages_s])
            audited = await cluster.cli("audit", "--since", "24h", "--json")
            await cluster.workers.pop().stop()
            async with opened(browser, cluster.url) as page:
                await page.get_by_label("Time span").select_option(label="Last 24 hours")
                await page.reload()
                await expect(page.locator("#step")).to_have_text("Each bar is 30 min")
                await expect(figure(page, "Requests")).to_have_text("3")
                assert len(audited.out.splitlines()) == 3

                notice = page.get_by_role("status")
                await expect(notice).to_contain_text("No worker is running")
                await asyncio.to_thread(broker.stop, grace_s=0)
                await expect(notice).to_contain_text("Kafka is down")
                gateway.signal(signal.SIGSTOP)
                await expect(notice).to_contain_text("not answering. These figures are from")
