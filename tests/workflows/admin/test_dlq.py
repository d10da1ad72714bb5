"""`carpool dlq`, run as a user would, against real Kafka."""

import asyncio
import json
import re
import tomllib
from pathlib import Path

import pytest

from carpool.schemas.settings.models import Settings
from carpool.workflows.simulator import answer_for, error_for
from tests.rigs.cluster import CHAT, chat, eventually, said

DOCS = Path(__file__).parents[3] / "docs"
PAGE = "".join((DOCS / f"{name}.md").read_text() for name in ("quotas", "failures", "budgets"))


def failing(status, once=lambda: True):
    async def hook(call, request):
        await eventually(once)
        return error_for(call, status)

    return hook


def request(caller, body, url=CHAT, **options):
    return {"id": "r1", "caller": caller, "url": url, "body": body} | options


def waiters(cluster):
    partitions = cluster.workers[0].parts.worker.partitions.values()
    return sum(len(partition.flights.waiting) for partition in partitions)


async def dlq(cluster, *args, code=0):
    ran = await cluster.cli("dlq", *args, "--json")
    assert ran.code == code, ran.err
    return json.loads(ran.out)


async def answers(cluster, count):
    async def found():
        replies = {
            each["caller"]: each for each in await cluster.replies() if not each.get("error")
        }
        return len(replies) >= count and replies

    return await eventually(found)


async def test_a_letter_is_shown_and_redriven_once_to_all_its_waiters(carpool, provider):
    cluster = await carpool(route={"max_attempts": 2})
    provider.hook = failing(500, lambda: waiters(cluster) == 3)
    body = chat("Paint it \x9b31m red")
    await cluster.produce(*(request(name, body, grouped=name == "a") for name in "abc"))
    await cluster.events(cluster.topics.dead_letters, 1)

    commands = ("list", "--json"), ("show", 0, "--json"), ("list",), ("show", 0), ("show", 7)
    listed, shown, table, text, missing = await asyncio.gather(
        *(cluster.cli("dlq", *command) for command in commands)
    )
    (row,), letter = json.loads(listed.out)["letters"], json.loads(shown.out)
    assert (row["id"], row["code"], row["waiters"], row["attempts"]) == (0, "provider_error", 3, 2)
    assert letter["request"]["body"] == body
    assert [waiter["caller"] for waiter in letter["waiters"]] == ["a", "b", "c"]
    assert [attempt["status"] for attempt in letter["attempts"]] == [500, 500]
    assert "provider_error" in table.out
    assert "Paint it" in text.out and "\x9b" not in text.out
    assert missing.code == 1 and "no dead letter 7" in missing.err

    provider.hook = None
    assert (await dlq(cluster, "redrive", 0))["redriven"] == [{"id": 0, "requests": 3}]
    replies = await answers(cluster, 3)
    right = "r1", answer_for("Paint it \x9b31m red")
    assert {(each["id"], said(each["body"])) for each in replies.values()} == {right}
    assert provider.stats.calls == 3

    twice, left = await asyncio.gather(dlq(cluster, "redrive", 0, code=1), dlq(cluster, "list"))
    assert "--again" in twice["skipped"][0]["why"] and left["total"] == 0
    assert (await dlq(cluster, "redrive", 0, "--again"))["redriven"]


async def test_every_kind_of_letter_is_redriven_or_skipped(carpool, provider, monkeypatch):
    monkeypatch.setenv("HOOK_SECRET", "a secret")
    hook = {"scheme": "token", "header": "x-token", "secret_env": "HOOK_SECRET"}
    hook["body"] = chat("{{ payload.text }}")
    cluster = await carpool(route={"max_attempts": 1}, webhooks={"tickets": hook})
    provider.hook = failing(400)
    await cluster.post("/webhooks/tickets", {"text": "Hook"}, {"x-token": "a secret"})
    job = (await cluster.post(CHAT, chat("Job"), {"prefer": "respond-async"})).json["url"]
    many = {"model": "sim-embed", "input": ["x", "y"]}
    await cluster.produce(request("many", many, "/v1/embeddings"), b"not JSON")
    await cluster.events(cluster.topics.dead_letters, 4)
    assert (await cluster.get(job)).status == 400

    provider.hook = failing(400, lambda: waiters(cluster) == 2)
    forms = [
        {"model": "sim-embed", "input": "z", "encoding_format": f} for f in ("float", "base64")
    ]
    await cluster.produce(*(request(b["encoding_format"], b, "/v1/embeddings") for b in forms))
    await cluster.events(cluster.topics.dead_letters, 5)

    async def resets(call, request):
        request.transport.abort()

    provider.hook = resets
    acting = {"model": "sim-chat", "input": "Act", "conversation": "c1"}
    await cluster.produce(request("actor", acting, "/v1/responses"))
    await cluster.events(cluster.topics.dead_letters, 6)

    provider.hook = None
    done = await dlq(cluster, "redrive", "--all")
    assert len(done["redriven"]) == 4
    refused, unknown = done["skipped"]
    assert "would be refused" in refused["why"] and "may have taken effect" in unknown["why"]
    replies = await answers(cluster, 5)
    assert said(replies["webhook:tickets"]["body"]) == answer_for("Hook")
    assert said((await cluster.get(job)).json) == answer_for("Job")
    assert len(replies["many"]["body"]["data"]) == 2
    vectors = [replies[form]["body"]["data"][0]["embedding"] for form in ("float", "base64")]
    assert list(map(type, vectors)) == [list, str]
    assert "actor" not in replies

    await dlq(cluster, "redrive", unknown["id"])
    assert "actor" in await answers(cluster, 6)


async def test_all_leaves_out_a_state_change_that_may_have_run(carpool, provider):
    cluster = await carpool()
    provider.hook = failing(504)
    acting = {"model": "sim-chat", "input": "Act", "conversation": "c1"}
    await cluster.produce(request("actor", acting, "/v1/responses"))
    await cluster.events(cluster.topics.dead_letters, 1)
    provider.hook = None
    done = await dlq(cluster, "redrive", "--all")
    assert not done["redriven"] and "may have taken effect" in done["skipped"][0]["why"]
    assert provider.stats.calls == 1


@pytest.mark.long
async def test_the_manuals_commands_give_a_late_request_a_new_deadline(carpool, provider):
    cluster = await carpool(route={"max_attempts": 1})
    late = request("late", chat("Q", model="new"), deadline="2001-01-01T00:00:00Z", timeout_s=0)
    cluster.configure(routes={"main": cluster.values["routes"]["main"] | {"models": ["new"]}})
    await cluster.produce(late | {"workload": "nightly"})
    await cluster.events(cluster.topics.dead_letters, 1)
    cluster.configure(workloads={"nightly": {}})
    await cluster.workers.pop().stop()
    await cluster.add_worker()

    commands = re.findall(r"^carpool (dlq [^#\n]*)", PAGE, re.MULTILINE)
    assert len(commands) >= 3
    for command in commands:
        ran = await cluster.cli(*command.split())
        assert ran.code == 0, ran.out + ran.err
    assert said((await answers(cluster, 1))["late"]["body"]) == answer_for("Q")


def test_the_manuals_settings_are_valid():
    blocks = re.findall(r"```toml\n(.*?)```", PAGE, re.DOTALL)
    limits, pool, fallback, money, balance = (Settings(**tomllib.loads(each)) for each in blocks)
    assert pool.routes["first"].pool == pool.routes["second"].pool == "openai"
    assert limits.routes["main"].limits and fallback.routes["main"].fallback
    assert money.tenants["acme"].budget_usd and balance.routes["main"].balance
