"""Pipelines and providers' batches, through reloads and moves."""

import pytest
import tomli_w

from carpool.workflows.simulator import BatchRules
from tests.rigs.cluster import CHAT, chat, eventually
from tests.rigs.company import held, one_up, outcomes, prompts_of, submit
from tests.rigs.pipelines import Piped
from tests.workflows.moving.rig import serve, stop_with_calls_running, target

pytestmark = [pytest.mark.long, pytest.mark.timeout(400)]


@pytest.mark.parametrize("burst", ["latest", "each"])
async def test_a_pipeline_goes_on_where_it_was(kafka, provider, tmp_path, values, burst):
    async with (
        one_up(kafka, provider, tmp_path, **values) as (old, up),
        target(kafka, provider, tmp_path, 12, **values) as new,
    ):
        body = chat("{{ payload.text }}", temperature=1)
        piped = await Piped(old, "docs").configure(tenant="acme", body=body, burst=burst).create()
        new.configure(pipelines=old.values["pipelines"])
        assert "reloaded" in await up.reload()

        async def send(word, keys):
            for key in keys:
                piped.send(f"key-{key}", {"text": f"{word} {key}"})
            await piped.flush()

        await send("Done", range(20))
        await piped.values(20)
        release = held(provider)
        await send("Open", range(10, 40))
        await stop_with_calls_running(up, provider, release)
        await send("Unread", range(40, 50))
        ran = await old.cli("migrate", "--to", new.config)
        assert ran.code == 0, ran.err

        await serve(new, workers=2)
        await piped.values(60)
        await send("Unread", range(40, 50))  # Unchanged, which each key's mark knows.
        await send("Later", range(20))
        texts = [each["text"] for each in await piped.values(90)]
        assert (len(texts), len(set(texts))) == (90, 80)
        assert sorted(prompts_of(provider)) == sorted(set(texts))


async def test_a_pipeline_is_not_moved_from_unread_records(kafka, provider, tmp_path, values):
    async with one_up(kafka, provider, tmp_path, **values) as (old, up):
        piped = Piped(old, "docs").configure(tenant="acme", body=chat("{{ payload.text }}"))
        (await piped.create()).send("a", {"text": "Read"})
        await up.reload()
        await piped.values(1)
        await up.stop()
        piped.send("b", {"text": "Unread"})
        await piped.flush()
        (file := tmp_path / "embedded.toml").write_text(tomli_w.dumps(old.values | {"kafka": {}}))

        ran = await old.cli("migrate", "--to", file)
        assert "The pipeline docs has not read all" in ran.err
        await up.start(old, "up")
        await piped.values(2)
        await up.stop()
        assert (await old.cli("migrate", "--to", file)).code == 0


async def test_batches_are_carried_in_place_and_never_divided(kafka, provider, tmp_path, values):
    provider.batch_rules = BatchRules(takes_s=1e9)
    values["route"] = {"economy": ["batch"], "batch_min_s": 120}
    async with (
        one_up(kafka, provider, tmp_path, **values) as (old, up),
        target(kafka, provider, tmp_path, 4, **values) as new,
        target(kafka, provider, tmp_path, 8, "wider", **values) as wider,
    ):
        acme = values["tenants"]["acme"] | {"tier": "economy"}
        old.configure(tenants=values["tenants"] | {"acme": acme})
        new.configure(tenants=old.values["tenants"])
        assert "reloaded" in await up.reload()
        jobs = await submit(old, "acme", [f"Job {n}" for n in range(60)])

        def posted(path):
            return [each for each in provider.calls if (each.method, each.path) == ("POST", path)]

        def rows_sent():
            return sum(each.raw.count(b'"custom_id"') for each in posted("/v1/files"))

        await eventually(lambda: rows_sent() == 60)
        await eventually(lambda: len(posted("/v1/batches")) == len(posted("/v1/files")))
        old.configure(prices={"*": {"call": 2}}, aliases={"other": "sim-chat"})
        assert "reloaded" in await up.reload()
        await up.stop()
        refused = await old.cli("migrate", "--to", wider.config)
        assert "Providers still have" in refused.err
        ran = await old.cli("migrate", "--to", new.config)
        assert ran.code == 0, ran.err

        await serve(new, workers=2)
        provider.batch_rules.takes_s = 0
        assert {each.status for each in await outcomes(new, "acme", jobs)} == {200}
        assert (rows_sent(), posted(CHAT)) == (60, []), [each.path for each in provider.calls]
