"""What the dashboard says when things go wrong, in a browser. The tests share one cluster."""

import asyncio
import json
import re

import pytest
import pytest_asyncio
from playwright.async_api import expect

from carpool.dispatch.limits import health
from tests.gateway.monitoring.browser import IN_A_BROWSER, find
from tests.gateway.monitoring.incident import KEYS, REFUSED, incident
from tests.gateway.monitoring.traffic import EMBED, Scrape
from tests.rigs.cluster import eventually
from tests.transport.clusters.secured import PASSWORD, Secured

pytestmark = IN_A_BROWSER
ADMIN = {"authorization": f"Bearer {KEYS['admin']}"}


@pytest_asyncio.fixture(
    scope="module",
    loop_scope="module",
    params=["open", pytest.param("ACLs", marks=pytest.mark.long)],
)
async def run(request, kafka, tmp_path_factory):
    secured = Secured(tmp_path_factory.mktemp("secured")) if request.param == "ACLs" else None
    with pytest.MonkeyPatch.context() as patch:
        for name, secret in (KEYS | {"KAFKA_PASSWORD": PASSWORD}).items():
            patch.setenv(name, secret)
        patch.setattr(health, "STALLED_S", 2)
        if secured:
            secured.broker.start()
            request.addfinalizer(lambda: secured.broker.stop(grace_s=0))
        async with incident(kafka, tmp_path_factory.mktemp("incident"), secured) as running:
            yield running


@pytest_asyncio.fixture(loop_scope="module")
async def page(run, browser):
    async with run.page(browser) as opened:
        yield opened


def row(page, table, name):
    return page.locator(f"#{table} tbody tr", has=page.locator(f"b:text-is('{name}')"))


def cell(page, table, name, heading):
    return row(page, table, name).locator(f"td[data-label='{heading}']")


async def found(page, by, text, expected):
    """Look it up until the first record is as expected, since the audit comes a moment late."""
    first = page.locator("#found article").first

    async def look():
        async with page.expect_response("**/look-up*"):
            await find(page, by, text)
        await expect(page.locator("#found")).not_to_contain_text("Searching")
        return await first.count() and expected in await first.inner_text()

    await eventually(look)
    return first


async def test_with_no_traffic_it_gives_the_base_url_and_a_line_that_works(run, page):
    await expect(page.locator("#welcome")).to_contain_text(f"{run.cluster.url}/v1")
    line = await page.locator("#welcome pre").inner_text()
    shell = await asyncio.create_subprocess_shell(
        f"YOUR_TENANT_KEY={KEYS['acme']}; {line} --fail --silent", stdout=asyncio.subprocess.PIPE
    )
    assert (await shell.communicate())[0] and shell.returncode == 0
    await expect(page.locator("#welcome")).to_be_hidden()


async def test_the_one_refused_input_of_a_hundred_comes_first(run, page):
    texts = [REFUSED if n == 61 else f"text {n}" for n in range(100)]
    response = await run.post(EMBED, {"model": "sim-embed", "input": texts})
    first = await found(page, "id", response.headers["x-request-id"], "provider_error")
    await expect(first).to_contain_text("#61/100")


async def test_what_has_ended_does_not_hide_what_still_waits_under_the_same_id(run, page):
    provider, release = run.providers["main"], asyncio.Event()
    own, usual = {"x-request-id": "tried-again"}, provider.hook
    await run.post(EMBED, {"model": "sim-embed", "input": "known"}, headers=own)
    await found(page, "id", "tried-again", "called")

    async def hold(call, _):
        await release.wait()

    provider.hook = hold
    body = {"model": "sim-embed", "input": ["known", *(f"new {n}" for n in range(200))]}
    retry = asyncio.create_task(run.post(EMBED, body, headers=own))
    await found(page, "id", "tried-again", "still waiting")
    await expect(page.locator("#found article", has_text="still waiting")).to_have_count(1)
    provider.hook = usual
    release.set()
    await found(page, "id", (await retry).headers["x-request-id"], "Fingerprint")


async def test_a_hot_key_or_a_caller_gives_the_latest_records(run, page):
    for n in range(30):  # Each is a flight of its own.
        last = await run.ask("hot", headers={"x-request-id": f"order-{n}"}, temperature=1)

    async def all_are_audited():  # Each worker writes its own in its own time.
        records = await run.cluster.records(run.cluster.topics.audit)
        return sum(b'"order-' in each.value for each in records) == 30

    await eventually(all_are_audited)
    for by, text in (
        ("fingerprint", last.headers["x-carpool-fingerprint"]),
        ("caller", "gateway-*"),
    ):
        await found(page, by, text, "order-29@")
        await expect(page.locator("#found article").last).to_contain_text("order-10@")
    await found(page, "id", "order-3", "order-3@")
    await expect(page.locator("#found article")).to_have_count(1)


async def test_each_kind_of_trouble_is_named_with_its_time(run, page):
    await run.providers["backed"].stop()
    await run.queue_jobs(120, "limited")
    await run.queue_jobs(1, "hanging")
    assert (await run.ask("hello", "keyless")).status == 502
    assert (await run.ask("hello", "backed")).headers["x-carpool-route"] == "main"

    troubles = {"limited": "Throttled", "hanging": "Stalled", "keyless": "key refused"}
    for name, word in (troubles | {"backed": "Failing"}).items():
        await expect(cell(page, "routes", name, "State")).to_contain_text(
            re.compile(rf"{word}.* since \d")
        )
    await expect(cell(page, "routes", "main", "State").first).to_have_text("Open")
    assert (await run.cluster.cli("cancel", "--tenant", "acme")).code == 0


async def test_a_429_counts_while_its_request_still_waits(run, page):
    def refusals():
        return sum(each.stats.throttled for each in run.providers.values())

    await expect(cell(page, "routes", "limited", "Waiting")).to_have_text("0")
    before = refusals()
    await run.queue_jobs(1, "paused")
    await expect(cell(page, "routes", "paused", "State")).to_contain_text("paused for")
    assert refusals() > before
    await expect(page.locator("#totals")).to_contain_text(f"{refusals()} answered with 429")


async def test_an_outage_says_how_long_which_requests_failed_and_when_it_was_last_tried(run, page):
    state = cell(page, "routes", "stopped", "State")
    await run.providers["stopped"].stop()
    response = await run.ask("hello", "stopped", headers={"x-request-id": "in-the-outage"})
    assert response.json["error"]["code"] == "provider_unavailable"
    await expect(state).to_contain_text(re.compile(r"Down for \d"))
    await run.providers["stopped"].start()

    await page.locator("#failures").get_by_role("button", name="provider_unavailable").click()
    await expect(page.locator("#found article")).to_have_count(1)
    await expect(page.locator("#found")).to_contain_text(re.compile("in-the-outage@.*is down"))
    await page.locator("#totals").get_by_role("button", name="failed").click()
    await expect(page.locator("#found")).to_contain_text("provider_auth")
    await expect(state).to_contain_text(re.compile(r"last tried ([3-9]|\d\d) s ago"))


async def test_share_always_alone_is_told_that_it_needs_a_ttl(run, page):
    for _ in range(6):
        await run.ask("again", headers={"x-carpool-workload": "always"}, temperature=1)
    advice = page.locator("#unshared article", has_text="not-kept")
    await expect(advice).to_contain_text(re.compile(r"5\sduplicates.*cache_ttl_s"))


async def test_a_dead_letter_has_the_id_that_dlq_gives_and_is_marked_once_redriven(run, page):
    await run.ask(REFUSED, headers={"x-request-id": "to-redrive"})
    letter = page.locator("#dead-letters tr", has_text="to-redrive").last
    await expect(letter).to_contain_text(re.compile(r"\b20\d\d\b"))
    listed = json.loads((await run.cluster.cli("dlq", "list", "--json")).out)["letters"][-1]
    await expect(letter.locator("td").first).to_have_text(str(listed["id"]))

    assert (await run.cluster.cli("dlq", "redrive", listed["id"])).code == 0
    await expect(letter).to_contain_text("Redriven at")


async def test_the_focus_stays_on_a_hot_key_under_traffic(run, page):
    await run.ask("popular")
    name = (await run.ask("popular")).headers["x-carpool-fingerprint"][:10]
    await page.get_by_role("button", name=name).focus()
    for _ in range(5):
        await run.ask("popular")
    shared = page.locator("#hot tr", has_text=name).locator("td[data-label=Shared]")
    await expect(shared).to_have_text("6")
    await page.keyboard.press("Enter")
    await expect(page.locator("#found")).to_contain_text("cached")


async def test_a_tenants_queue_is_shown_and_its_requests_say_what_they_wait_for(run, page):
    ids = await run.queue_jobs(7, "single", "zeta")
    await expect(cell(page, "tenants", "zeta", "Waiting")).to_have_text("6")
    first = await found(page, "id", ids[-1], "still waiting")
    await expect(first).to_contain_text("1 running, 6 waiting")

    late = await run.ask("late", "single", "zeta", {"x-carpool-timeout-s": "1"}, temperature=1)
    assert "It waited for the route single, which" in late.json["error"]["message"]
    await found(page, "id", late.headers["x-request-id"], "It waited for the route single")

    for _ in range(3):
        await run.ask("mine", tenant="zeta")
    expected = {"Requests": re.compile(r"^4 · 1\sfailed"), "Spent": "$0.25", "Saved": "$0.50"}
    for heading, text in (expected | {"p99": re.compile(r"^(1|1\.\d|9\d\d) m?s")}).items():
        await expect(cell(page, "tenants", "zeta", heading)).to_have_text(text)

    texts = []
    for part in (*run.cluster.workers, *run.cluster.gateways):
        async with run.cluster.http.get(f"{part.url}/metrics", headers=ADMIN) as response:
            texts.append(await response.text())
    names = ("queue_depth", "requests_total", "request_seconds_count", "usd_total", "saved_usd")
    totals = [Scrape(texts).total(f"tenant_{name}", tenant="zeta") for name in names]
    assert totals == [6, 4, 4, 0.25, 0.5]


async def test_jobs_wait_with_no_worker_and_a_spent_day_outlasts_the_restart(run, browser):
    assert (await run.ask("dear", "capped")).status == 200
    assert (await run.cluster.cli("cancel", "--tenant", "acme")).code == 0
    async with run.page(browser, width=660) as page:
        # Seven jobs on `single`, and the one on `hanging`: a cancel spares a call that is running.
        await expect(page.locator("#cluster")).to_contain_text(re.compile(r"\b16\swaiters"))
        await run.stop_workers()
        (job, *_) = await run.queue_jobs(5)
        await expect(page.get_by_role("status")).to_contain_text(
            re.compile(r"No worker is running.* about 13\.")
        )
        await expect(cell(page, "tenants", "zeta", "Waiting")).to_have_text("\N{EN DASH}")
        await found(page, "id", job, "still waiting")

        await run.start_workers()
        await expect(page.get_by_role("status")).to_be_hidden()
        await expect(cell(page, "routes", "capped", "State")).to_have_text("Spent for today")
        today = cell(page, "routes", "capped", "Today").locator("div").first
        await expect(today).to_have_text("$5.39 of $5.00")
        lines = """(div) => {
            const range = new Range();
            range.setStart(div.firstChild, 0);
            range.setEnd(div.firstChild, 5);
            return range.getClientRects().length;
        }"""
        assert await today.evaluate(lines) == 1
        assert await page.evaluate("() => document.documentElement.scrollWidth") <= 660
