"""`embed --tier economy` with real processes, one of which is killed at each step of a batch."""

import asyncio
import json
import re

import pytest

from carpool.workflows.simulator import PRICE, BatchRules, floats_for, tokens_in
from tests.rigs.cluster import eventually

pytestmark = pytest.mark.long

DISTINCT = [f"text number {number}" for number in range(300)]
TEXTS = DISTINCT + DISTINCT[:100]
FULL_USD = sum(map(tokens_in, DISTINCT)) * PRICE["input"] / 1e6
# A call of the Batch API, and whether the provider has acted on it when the worker dies.
STEPS = [
    ("POST /v1/files", False),
    ("POST /v1/files", True),
    ("POST /v1/batches", False),
    ("POST /v1/batches", True),
    ("GET /v1/batches/.*", False),
    ("GET /v1/files/.*/content", False),
    ("DELETE /v1/files/.*", False),
    ("DELETE /v1/files/.*", True),
]


async def embed(cluster):
    source, out = cluster.folder / "texts.txt", cluster.folder / "out.jsonl"
    source.write_text("\n".join(TEXTS))
    ran = await cluster.cli(
        "embed", source, "--model", "sim-embed", "--out", out, "--tier", "economy"
    )
    assert ran.code == 0, ran.err
    rows = map(json.loads, out.read_text().splitlines())
    assert [row["embedding"] for row in rows] == [
        pytest.approx(floats_for(text, 8)) for text in TEXTS
    ]


async def check_half_price_and_no_file(provider):
    await eventually(lambda: not any(id.startswith("file") for id in provider.account.objects))
    assert provider.stats.inputs == len(DISTINCT)
    assert provider.stats.usd == pytest.approx(FULL_USD / 2)


def at(step, provider, act, *, acted=False):
    """Run `act` when the provider first gets such a call."""

    async def hook(call, request):
        if re.fullmatch(step, f"{call.method} {call.path}"):
            provider.hook = None
            if acted:  # The call is made again without this hook, and its answer goes nowhere.
                await provider.handle(request)
            task.set_result(asyncio.create_task(act()))
            await asyncio.Event().wait()

    provider.hook, task = hook, asyncio.Future()
    return task


def start(carpool, **options):
    kafka = {"partitions": 2, "session_timeout_s": 6}
    return carpool(
        gateways=0,
        processes=True,
        kafka_settings=kafka,
        **{"route": {"economy": "batch"}} | options,
    )


@pytest.mark.parametrize(("step", "acted"), STEPS)
async def test_each_text_is_paid_for_once_at_half_price_through_a_kill(
    carpool, provider, step, acted
):
    provider.batch_rules = BatchRules(takes_s=2)
    cluster = await start(carpool)

    async def kill_and_replace():
        await cluster.workers[0].kill()
        await cluster.add_worker()

    killing = at(step, provider, kill_and_replace, acted=acted)
    await embed(cluster)
    await (await killing)
    await check_half_price_and_no_file(provider)


@pytest.mark.parametrize(("step", "acted"), STEPS[3:6])
async def test_the_command_itself_is_killed_with_its_own_worker(carpool, provider, step, acted):
    provider.batch_rules = BatchRules(takes_s=2)
    cluster = await start(carpool, workers=0)

    async def kill():
        first_run.cancel()  # That sends SIGKILL.
        await asyncio.wait([first_run])

    killing, first_run = at(step, provider, kill, acted=acted), asyncio.create_task(embed(cluster))
    await (await killing)
    await embed(cluster)
    await check_half_price_and_no_file(provider)


async def test_batches_move_with_their_partitions(carpool, provider):
    provider.batch_rules = BatchRules(takes_s=1e9)
    cluster = await start(carpool)
    embedding = asyncio.create_task(embed(cluster))
    await eventually(lambda: sum(call.path == "/v1/batches" for call in provider.calls) == 2)
    await cluster.add_worker()
    await cluster.balanced(2)
    await cluster.workers[0].stop()
    provider.batch_rules.takes_s = 0
    await embedding
    await check_half_price_and_no_file(provider)


async def test_every_row_is_answered_in_time_when_the_batch_never_finishes(carpool, provider):
    provider.batch_rules = BatchRules(takes_s=1e9, cancelling_s=1e9)
    cluster = await start(carpool, route={"economy": "batch", "batch_min_s": 15}, job_timeout_s=40)
    await embed(cluster)
    assert any(call.path.endswith("/cancel") for call in provider.calls)
    assert provider.stats.usd == pytest.approx(FULL_USD)
