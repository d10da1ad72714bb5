"""A real server queues in silence. With nothing set, the queue stays in Carpool."""

import asyncio

import pytest

from tests.real.conftest import CHAT_MODEL, llama_server
from tests.rigs.cluster import CHAT, Cluster, chat, eventually

pytestmark = [pytest.mark.real, pytest.mark.timeout(1800)]

SLOTS = 4


@pytest.fixture
def server(tmp_path):
    with llama_server(CHAT_MODEL, tmp_path, "--ctx-size", "1024", slots=SLOTS) as url:
        yield url


@pytest.mark.parametrize("workers", [1, 2])
async def test_an_urgent_request_passes_2000(server, kafka, tmp_path, workers, record_property):
    def ask(prompt, headers=None):
        return cluster.post(CHAT, chat(prompt, model=CHAT_MODEL, max_tokens=4), headers)

    def answered():
        return sum(task.done() for task in backlog)

    async def has_learnt():
        quotas = [quota for each in await cluster.reports() for quota in each.quotas]
        return sum("max_concurrency" in quota.learnt for quota in quotas) == workers

    async def has_all():
        quotas = [quota for each in await cluster.reports() for quota in each.quotas]
        return sum(quota.waiting + quota.calls for quota in quotas) == len(backlog)

    async with Cluster(kafka, server, tmp_path, workers=workers) as cluster:
        backlog = [asyncio.create_task(ask(f"What is {n} plus one?")) for n in range(2000)]
        try:
            await eventually(has_all, timeout_s=300)
            for number in range(3):
                before, began = answered(), asyncio.get_running_loop().time()
                assert (await ask(f"Urgent {number}", {"x-carpool-priority": "9"})).status == 200
                record_property("urgent_s", asyncio.get_running_loop().time() - began)
                # Its wait is counted in answers, which holds on a machine of any speed.
                assert answered() - before <= 8 * SLOTS
                await eventually(has_learnt, timeout_s=300)
            assert answered() < 1000
            assert {task.result().status for task in backlog if task.done()} == {200}
        finally:
            for task in backlog:
                task.cancel()
            await asyncio.wait(backlog)
