"""Callers choose model names, which must not fill `control`. On the jumping clock."""

import asyncio

import pytest

from carpool.schemas.stored.control import Ledger, Report, read_message
from tests.dispatch.rig import Provider, Rig, codes, error, simulated


def only_m(status=404):
    def decide(call):
        model = call.body["model"]
        return None if model == "m" else error(status, f"There is no model {model}.")

    return Provider(decide)


def published(rig, kind):
    messages = (read_message(data) for _, data in rig.log)
    return [each for each in messages if isinstance(each, kind)]


@pytest.mark.parametrize("limits", [{}, {"max_concurrency": 2}], ids=["free", "claimed"])
@simulated
async def test_made_up_names_are_answered_and_do_not_pile_up(limits):
    async with Rig(only_m(), workers=2, main=limits) as rig:
        await rig.send()
        made_up = [rig.send({"model": f"x{number}"}) for number in range(700)]
        assert codes([await rig.send()]) == ["ok"]
        assert set(codes(await asyncio.gather(*made_up))) == {"provider_error"}
        await asyncio.sleep(2)
        assert all(len(list(each.dispatcher.quotas)) <= 200 for each in rig.workers)
        reports = published(rig, Report)
        assert max(len(each.quotas) for each in reports) <= 400
        own = [each for each in reports if each.worker == reports[0].worker][-1]
        assert [each.calls for each in own.quotas if each.model == "m"] == [2]


@pytest.mark.parametrize("status", [400, 403, 404, 422, 503])
@simulated
async def test_made_up_names_leave_the_ledger(status):
    async with Rig(only_m(status), main={"rpd": 10}) as rig:
        await asyncio.gather(*(rig.send({"model": f"x{number}"}) for number in range(20)))
        await asyncio.sleep(1)
        await rig.send()
        await asyncio.sleep(1)
        assert list(published(rig, Ledger)[-1].totals.values()) == [1]
        cluster = rig.workers[0].cluster
        assert [*cluster.totals.values()] == [1] and [*map(len, cluster.ledgers.values())] == [1]


@simulated
async def test_a_server_that_answers_to_any_name_does_not_fill_the_ledger():
    async with Rig(Provider(), main={"rpd": 10_000}) as rig:
        for hundred in range(13):
            await asyncio.gather(*(rig.send({"model": f"x{hundred}-{n}"}) for n in range(100)))
        await asyncio.sleep(1)
        totals = published(rig, Ledger)[-1].totals
        assert len(totals) <= 1001 and sum(totals.values()) == 1300
