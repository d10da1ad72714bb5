"""When refusals become a verdict on the key, the money or the route. On the jumping clock."""

import asyncio
from itertools import pairwise

import pytest

from tests.dispatch.rig import Provider, Reply, Rig, codes, error, now, simulated


def is_probe(call):
    return call.body.get("max_tokens") == 16


@pytest.mark.parametrize(("status", "code"), [(402, "quota_exhausted"), (403, "provider_auth")])
@simulated
async def test_the_second_request_and_a_probe_make_a_verdict_that_passes(status, code):
    async with Rig(provider := Provider(lambda _: error(status))) as rig:
        assert codes([await rig.send() for _ in range(3)]) == ["provider_error", code, code]
        assert sum(map(is_probe, provider.calls)) == 1 and now() < 2
        provider.decide = None
        await asyncio.sleep(61)
        assert codes([await rig.send()]) == ["ok"]


@pytest.mark.parametrize("size", [10, 300])
@simulated
async def test_an_outage_of_500s_is_found_and_loses_no_patient_request(size):
    async with Rig(provider := Provider(lambda _: error(500))) as rig:
        patient = [rig.send() for _ in range(size)]
        assert codes([await rig.send(wait_for_route=False)]) == ["provider_unavailable"]
        assert now() < 15 and len(provider.calls) < 60
        await asyncio.sleep(15)
        provider.decide = None
        assert set(codes(await asyncio.gather(*patient))) == {"ok"}


@pytest.mark.parametrize("reply", [error(400), Reply(after_s=600)], ids=["refused", "hangs"])
@simulated
async def test_if_the_probe_tells_nothing_a_count_decides(reply):
    async with Rig(Provider(lambda call: reply if is_probe(call) else error(403))) as rig:
        answers = [await rig.send() for _ in range(5)]
        assert codes(answers) == ["provider_error"] * 4 + ["provider_auth"] and now() < 8


@simulated
async def test_a_slow_quota_makes_no_verdict_of_a_run_of_bad_requests():
    provider = Provider(lambda call: None if is_probe(call) else error(403))
    async with Rig(provider, main={"rpm": 6}) as rig:
        assert codes(await rig.burst(12)) == ["provider_error"] * 12
    assert min(b.at - a.at for a, b in pairwise(provider.calls[1:])) > 9


@pytest.mark.parametrize("status", [402, 403, 500])
@simulated
async def test_a_probe_repeats_nothing_of_a_call_that_changes_state(status):
    async with Rig(provider := Provider(lambda _: error(status))) as rig:
        for text in "ab":
            await rig.send({"input": text, "conversation": "c1"}, url="/v1/responses")
        await asyncio.sleep(1)
    assert [call.body.get("conversation") for call in provider.calls] == ["c1", "c1", None]


@simulated
async def test_a_quota_is_not_forgotten_while_its_probe_waits():
    async with Rig(provider := Provider(lambda _: error(403)), main={"rpd": 2}) as rig:
        assert codes(await rig.burst(2)) == ["provider_error"] * 2
        await asyncio.sleep(700)
        assert len(list(rig.workers[0].dispatcher.quotas)) == 1 and len(provider.calls) == 2
