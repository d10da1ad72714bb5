import pytest_asyncio
from playwright.async_api import async_playwright

from tests.gateway.monitoring.browser import CHROMIUM, FLAGS
from tests.gateway.monitoring.traffic import mixed_run


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def mixed(kafka, tmp_path_factory):
    """Two workers and two gateways after a mixed run. Tests must send them no more requests."""
    folder, limits = tmp_path_factory.mktemp("mixed"), {"rpm": 60_000, "rpd": 1000}
    async with mixed_run(kafka, folder, workers=2, gateways=2, route=limits) as run:
        yield run


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)
        yield browser
        await browser.close()
