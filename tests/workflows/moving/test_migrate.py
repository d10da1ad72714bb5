"""`carpool migrate`, between real processes and brokers."""

import asyncio
import json

import pytest

from carpool.schemas.settings.environment import SetupError
from carpool.workflows.disk.finished import delete_before
from carpool.workflows.moving import copying, move
from carpool.workflows.simulator import floats_for
from tests.chaos.brokers import Brokers
from tests.rigs.cluster import CARPOOL, CHAT, Process, chat, eventually, said
from tests.rigs.company import bearer, held, one_up, outcomes, prompts_of, submit
from tests.workflows.moving.rig import deliver, serve, stop_with_calls_running, target

pytestmark = [pytest.mark.long, pytest.mark.timeout(400)]

TEXTS = {"model": "sim-embed", "input": [f"Row {n}" for n in range(300)]}
KEYED = bearer("acme", **{"idempotency-key": "order-7"})


async def test_from_the_embedded_broker_to_three_with_48_partitions(provider, tmp_path, values):
    provider.stores = True
    sixteen = {"kafka_settings": {"partitions": 16}}
    async with one_up(None, provider, tmp_path, **sixteen, **values) as (old, up):
        assert (await old.post(CHAT, chat("All that it has"), bearer("poor"))).status == 200
        vectors = (await old.post("/v1/embeddings", TEXTS, bearer("acme"))).json["data"]
        order = said((await old.post(CHAT, chat("Order", temperature=1), KEYED)).json)
        asked = {"model": "sim-chat", "input": "Remember"}
        response = (await old.post("/v1/responses", asked, bearer("acme"))).json["id"]
        for number in range(8):
            await deliver(old, number)
        await eventually(lambda: sum("Hook" in each for each in prompts_of(provider)) == 8)
        jobs = await submit(old, "acme", [f"Done {n}" for n in range(20)])
        await outcomes(old, "acme", jobs)

        release = held(provider)
        jobs += await submit(old, "acme", [f"Job {n}" for n in range(100)])
        jobs += await submit(old, "acme", ["Long " * 2000, "Huge " * 300_000])
        for number in range(8, 12):
            await deliver(old, number)
        await stop_with_calls_running(up, provider, release)
        calls_before = provider.stats.calls

        async with (
            Brokers(tmp_path, 3) as brokers,
            target(brokers.address, provider, tmp_path, 48, **values) as new,
        ):
            # Killed once it has begun to copy, and then run again.
            first = await asyncio.create_subprocess_exec(
                *CARPOOL, "migrate", "--to", str(new.config), env=old.env
            )

            async def has_begun():
                try:
                    return await new.records(new.topics.kept)
                except SetupError:
                    assert first.returncode is None

            await eventually(has_begun, timeout_s=120)
            first.kill()
            await first.wait()
            assert "has not finished" in (await new.cli("worker", "--port", 0)).err
            ran = await old.cli("migrate", "--to", new.config, "--json")
            assert ran.code == 0, ran.err
            assert json.loads(ran.out)["carried"]["vectors"] == 300
            assert provider.stats.calls == calls_before
            assert "has moved" in (await old.cli("up", "--port", 0)).err

            await serve(new, workers=2)
            answered = await outcomes(new, "acme", jobs)
            assert {each.status for each in answered} == {200}
            assert {said(each.json) for each in answered} <= {
                c.text for c in provider.calls if "messages" in c.body
            }
            refused = await new.post(CHAT, chat("More"), bearer("poor"))
            assert refused.json["error"]["code"] == "budget_exhausted"
            assert said((await new.post(CHAT, chat("Order", temperature=1), KEYED)).json) == order
            again = (await new.post("/v1/embeddings", TEXTS, bearer("acme"))).json["data"]
            assert again == vectors
            follow_up = asked | {"previous_response_id": response}
            assert (await new.post("/v1/responses", follow_up, bearer("acme"))).status == 200
            assert (await new.post("/v1/responses", follow_up, bearer("poor"))).status == 403
            for number in range(12):
                await deliver(new, number)
            for number in range(12):
                await deliver(new, number, text=f"Later {number}", id=f"later-{number}")
            await eventually(lambda: sum("Later" in each for each in prompts_of(provider)) == 12)

            prompts = prompts_of(provider)
            assert len(prompts) == len(set(prompts))
            assert {f"Job {n}" for n in range(100)} <= set(prompts)
            inputs = [
                text
                for call in provider.calls
                if call.endpoint == "embeddings"
                for text in call.body["input"]
            ]
            assert sorted(inputs) == sorted(TEXTS["input"])
            audit = await new.events(new.topics.audit)
            first_call = [each for each in audit if each["tenant"] == "poor" and each.get("usd")]
            assert [each["requests"][0][3] for each in first_call] == [-1]


@pytest.mark.parametrize("partitions", [3, 4])
async def test_any_interruption(kafka, provider, tmp_path, values, monkeypatch, partitions):
    values["worker"] = {"memory_mb": 8}
    async with (
        one_up(kafka, provider, tmp_path, **values) as (old, up),
        target(kafka, provider, tmp_path, partitions, **values) as new,
    ):
        await old.post("/v1/embeddings", TEXTS, bearer("acme"))
        await old.produce(b"Not an event")
        release = held(provider)
        jobs = await submit(old, "acme", [f"Job {n} {'word ' * 3000}" for n in range(120)])
        for number in range(4):
            await deliver(old, number)
        await old.produce(
            {
                "v": 1,
                "id": "r1",
                "caller": "plain",
                "tenant": "acme",
                "url": CHAT,
                "body": chat("Plain"),
            }
        )

        async def some_are_parked():
            return any(each.backlog for each in await old.reports())

        await eventually(some_are_parked)
        await stop_with_calls_running(up, provider, release)

        copy, allowed = copying.Copier.copy, 0

        async def interrupted(*args, **options):
            nonlocal left
            if (left := left - 1) < 0:
                raise InterruptedError
            await copy(*args, **options)

        monkeypatch.setattr(copying.Copier, "copy", interrupted)
        while True:
            left = allowed = allowed * 2 + 5
            try:
                await move.migrate(old.settings, old.folder, new.settings, new.folder)
                break
            except InterruptedError:
                continue
        assert allowed > 100
        for name in ("audit", "dead_letters"):
            sizes = [len(await each.records(getattr(each.topics, name))) for each in (old, new)]
            assert sizes[0] == sizes[1] > 0

        await serve(new)
        await old.produce(
            {
                "v": 1,
                "id": "r2",
                "caller": "plain",
                "tenant": "acme",
                "url": CHAT,
                "body": chat("Late"),
            }
        )
        for _ in range(2):
            assert "Already moved" in (await old.cli("migrate", "--to", new.config)).out
        assert {each.status for each in await outcomes(new, "acme", jobs)} == {200}
        await eventually(lambda: len(prompts_of(provider)) >= 126)
        assert len(prompts_of(provider)) == len(set(prompts_of(provider))) == 126
        assert "would be done twice" in (await old.cli("migrate", "--abandon")).err
        assert (await new.cli("dlq", "list")).code == 0


async def test_what_cannot_be_safe_is_refused(kafka, provider, tmp_path, values, monkeypatch):
    async with (
        one_up(kafka, provider, tmp_path, **values) as (old, up),
        target(kafka, provider, tmp_path, 8, **values) as new,
        target(kafka, provider, tmp_path, 8, "used", **values) as used,
    ):

        async def refusal(to):
            ran = await old.cli("migrate", "--to", to.config)
            assert ran.code == 1
            return ran.err

        assert "Workers are still running" in await refusal(new)
        assert "the same topics" in await refusal(old)
        release = held(provider)
        jobs = await submit(old, "acme", [f"Job {n}" for n in range(10)])
        await stop_with_calls_running(up, provider, release)
        await (await used.add_worker()).stop()
        assert "have been used" in await refusal(used)
        new.configure(tenants={"poor": {}}, webhooks={})
        assert "acme has unfinished work" in await refusal(new)

        async def interrupted(*_):
            raise InterruptedError

        new.configure(tenants=values["tenants"])
        monkeypatch.setattr(move.records, "carry_audit", interrupted)
        with pytest.raises(InterruptedError):
            await move.migrate(old.settings, old.folder, new.settings, new.folder)
        assert "--abandon" in await refusal(used)
        assert (await old.cli("migrate", "--abandon")).code == 0
        await up.start(old, "up")
        assert {each.status for each in await outcomes(old, "acme", jobs)} == {200}
        assert "has not finished" in (await new.cli("worker", "--port", 0)).err


async def test_after_a_crash_it_refuses_or_bills_nothing_twice(kafka, provider, tmp_path, values):
    async with (
        one_up(kafka, provider, tmp_path, **values) as (old, up),
        target(kafka, provider, tmp_path, 8, **values) as new,
    ):
        provider.latency_s = 0.01
        jobs = await submit(old, "acme", [f"Job {n}" for n in range(600)])
        await up.kill()
        ran = await old.cli("migrate", "--to", new.config)
        if ran.code:
            assert "did not stop cleanly" in ran.err
            await (again := Process()).start(old, "up")
            await again.stop()
            ran = await old.cli("migrate", "--to", new.config)
        assert ran.code == 0, ran.err

        await serve(new)
        assert {each.status for each in await outcomes(new, "acme", jobs)} == {200}
        # A crash repeats the calls that were running, or whose answers had yet to reach Kafka.
        assert len(prompts_of(provider)) <= 600 + 2 * 4


async def test_vectors_that_only_the_index_has_are_carried(kafka, provider, tmp_path, values):
    async with (
        one_up(kafka, provider, tmp_path, **values) as (old, up),
        target(kafka, provider, tmp_path, 6, **values) as new,
    ):
        provider.dimensions = 256
        await old.post("/v1/embeddings", TEXTS, bearer("acme"))
        await up.stop()
        stored = await old.records(old.topics.kept)
        await delete_before(
            old.connection, {(old.topics.kept, r.partition): r.offset + 1 for r in stored}
        )
        assert (await old.cli("migrate", "--to", new.config)).code == 0

        await serve(new)
        provider.reset()
        again = await new.post("/v1/embeddings", TEXTS, bearer("acme"))
        assert again.json["data"][7]["embedding"] == pytest.approx(floats_for("Row 7", 256))
        assert provider.stats.inputs == 0
