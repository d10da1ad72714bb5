"""Batches are as large as helps, and no larger than the provider takes. On the jumping clock."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest

from carpool.dispatch.provider.http import Lost
from tests.dispatch.limiters import bucket, played_by, script
from tests.dispatch.rig import Provider, Reply, Rig, codes, error, now, simulated
from tests.rigs.zoo_loads import embed_rounds, growing, work_in

WORKERS = pytest.mark.parametrize("workers", [1, 2])


def sizes(provider, status=200):
    return [len(call.body["input"]) for call in provider.calls if call.status == status]


async def embed_rows(rig, count, text="Row", **options):
    """As a file's rows come: many at once, and in no request."""
    requests = [rig.embed(f"{text} {number}", worker=number, **options) for number in range(count)]
    return set(codes(await asyncio.gather(*requests)))


@pytest.mark.parametrize("size", [1, 3, 16, 256, pytest.param(2048, marks=pytest.mark.long)])
@pytest.mark.parametrize("parallel", [8, None])
@WORKERS
@simulated
async def test_embeddings_take_little_longer_than_direct_calls(workers, parallel, size):
    load = {"clients": 8, "size": size, "rounds": 20 if size <= 16 else 1}
    provider = growing(parallel)

    async def directly(body):
        await asyncio.sleep(0.003)  # As in the rig.
        await asyncio.sleep(provider.call(now(), work_in(body)).after_s)
        return True

    direct_s = await embed_rounds(directly, **load)
    async with Rig(Provider(played_by(growing(parallel))), workers) as rig:
        assert await embed_rounds(rig.ask, **load) <= 1.2 * direct_s


@pytest.mark.parametrize(("limits", "most_s"), [({}, 12), ({"rpm": 1200}, 8)])
@simulated
async def test_single_inputs_are_merged_when_calls_are_scarce(limits, most_s):
    async with Rig(Provider(bucket(20, 20)), main=limits) as rig:
        # Directly, these 1,920 calls would take 96 s, and with no limit 6 s.
        assert await embed_rounds(rig.ask, clients=64, size=1, rounds=30) < most_s


@simulated
async def test_a_limit_on_calls_a_day_fills_every_batch():
    async with Rig(provider := Provider(), main={"rpd": 100}) as rig:
        await embed_rows(rig, 3000)
    assert sorted(sizes(provider)) == [952, 2048]


@pytest.mark.parametrize("status", [400, 413, 422])
@pytest.mark.parametrize("most", [96, 7])
@WORKERS
@simulated
async def test_a_limit_on_inputs_is_learnt_whatever_the_words(workers, most, status):
    provider = Provider(lambda call: error(status) if len(call.body["input"]) > most else None)
    async with Rig(provider, workers) as rig:
        assert await embed_rows(rig, 600) == {"ok"}
        await asyncio.sleep(10)
        for worker in list(rig.workers):
            await worker.stop()
            await rig.add_worker()
        provider.calls.clear()
        assert await embed_rows(rig, 600, "Next") == {"ok"}
    assert not sizes(provider, status) and max(sizes(provider)) >= most // 2


@simulated
async def test_where_calls_are_scarce_the_limit_on_inputs_is_found_closely():
    provider = Provider(lambda call: error(400) if len(call.body["input"]) > 100 else None)
    async with Rig(provider, main={"rpm": 600}) as rig:
        await embed_rows(rig, 600)
        provider.calls.clear()
        assert await embed_rows(rig, 4000, "Next") == {"ok"}
    assert max(sizes(provider)) >= 88 and len(sizes(provider, 400)) <= 8


@simulated
async def test_a_limit_on_tokens_does_not_hold_back_short_inputs():
    def decide(call):
        return error(400) if work_in(call.body).prompt_tokens > 5000 else None

    async with Rig(provider := Provider(decide)) as rig:
        assert await embed_rows(rig, 20, "long " * 800) == {"ok"}
        provider.calls.clear()
        assert await embed_rows(rig, 200) == {"ok"}
    assert sizes(provider) == [200]


@simulated
async def test_a_bad_input_teaches_no_limit():
    provider = Provider(lambda call: error(400) if "Row 5" in call.body["input"] else None)
    async with Rig(provider) as rig:
        assert await embed_rows(rig, 64) == {"ok", "provider_error"}
        await embed_rows(rig, 256, "Next")
    assert sizes(provider)[-1] == 256


@pytest.mark.parametrize("count", [10, 30])
@simulated
async def test_a_429_that_a_smaller_call_cures_is_a_limit_on_tokens(count):
    def decide(call):
        return error(429) if work_in(call.body).prompt_tokens > 30_000 else None

    async with Rig(provider := Provider(decide)) as rig:
        assert await embed_rows(rig, count, "word " * 8000) == {"ok"} and now() < 20
        provider.calls.clear()
        assert await embed_rows(rig, count, "next " * 8000) == {"ok"}
    assert not sizes(provider, 429)


@simulated
async def test_a_429_that_time_cures_is_no_limit_on_tokens():
    provider = Provider(script(*[error(429)] * 5))
    async with Rig(provider) as rig:
        await embed_rows(rig, 200, "word " * 100)
        await embed_rows(rig, 200, "next " * 100)
    assert sizes(provider)[-1] == 200


class Impatient(Provider):
    """It takes `input_s` for each input, and the read timeout is kept as `Http` keeps it."""

    input_s, timeouts = 0.02, 0

    @asynccontextmanager
    async def open(self, url, headers, body, connect_s, read_s):
        if body and self.input_s * len(json.loads(body)["input"]) > read_s:
            self.timeouts += 1
            await asyncio.sleep(read_s)
            raise Lost("SocketTimeoutError")
        self.decide = lambda call: Reply(after_s=self.input_s * len(call.body["input"]))
        async with super().open(url, headers, body, connect_s, read_s) as reply:
            yield reply


@pytest.mark.parametrize("limits", [{}, {"max_concurrency": 1}])
@simulated
async def test_batches_that_time_out_are_halved_and_stay_small(limits):
    async with Rig(provider := Impatient(), main={"read_timeout_s": 3} | limits) as rig:
        assert await embed_rows(rig, 2000, wait_for_route=False) == {"ok"}
        provider.timeouts = 0
        assert await embed_rows(rig, 1000, "Next") == {"ok"}
    assert provider.timeouts <= 1


@simulated
async def test_a_provider_that_hangs_is_still_found_to_be_down():
    (provider := Impatient()).input_s = 1000
    async with Rig(provider, main={"read_timeout_s": 3}) as rig:
        assert await embed_rows(rig, 200, wait_for_route=False) == {"provider_unavailable"}
        assert now() < 40


@pytest.mark.parametrize("status", [408, 504])
@pytest.mark.parametrize("outage_s", [0.02, 2])
@simulated
async def test_batches_grow_back_after_timeouts_that_had_nothing_to_do_with_size(status, outage_s):
    async with Rig(provider := Provider()) as rig:
        await embed_rows(rig, 256)
        ends_at = now() + outage_s
        provider.decide = lambda _: error(status) if now() < ends_at else None
        assert await embed_rows(rig, 256, "Now") == {"ok"}
        await asyncio.sleep(70)
        await embed_rows(rig, 256, "Soon")
        provider.calls.clear()
        await embed_rows(rig, 256, "Next")
    assert sizes(provider) == [256]


@simulated
async def test_rows_that_wait_to_fill_a_call_hold_up_no_other_tenant():
    async with Rig(Provider(latency_s=10), tenants={"files": {}, "search": {}}) as rig:
        for number in range(9):
            rig.embed(f"Row {number}", tenant="files")
            await asyncio.sleep(0.01)
        began, asks = now(), []
        for number in range(5):
            asks.append(asyncio.create_task(rig.ask({"input": [f"Q{number}"]}, tenant="search")))
            await asyncio.sleep(0.1)
        assert all(await asyncio.gather(*asks)) and now() - began < 11
