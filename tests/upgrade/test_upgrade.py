"""The first release writes every stored format and is killed. Today's code finishes its work."""

import asyncio
import shutil
from collections import Counter
from contextlib import AsyncExitStack
from pathlib import Path

import msgspec
import pytest

from carpool.workflows.simulator import answer_for, error_for
from tests.rigs.cluster import CARPOOL, CHAT, chat, eventually, said
from tests.rigs.commands import home as home
from tests.rigs.commands import running
from tests.rigs.scenes import all_committed
from tests.rigs.webhooks import ENVIRONMENT, Receiver, deliver, hook
from tests.upgrade.releases import RELEASE, install, up

pytestmark = [pytest.mark.long, pytest.mark.timeout(600)]

EMBEDDINGS, RESPONSES = "/v1/embeddings", "/v1/responses"
ASYNC = {"prefer": "respond-async"}
MCP = {"type": "mcp", "server_label": "bank", "server_url": "https://bank.example"}

# The provider holds whatever begins with "slow" for as long as the release runs.
EVENTS = {
    "small": "slow small",
    "large": "slow large " + "x" * 10_000,  # Named by its offset.
    "huge": "slow huge " + "x" * 1_200_000,  # In pieces.
}
BACKLOG = {f"parked {n}": f"slow parked {n} " + "x" * 20_000 for n in range(150)}
TEXTS = [f"row {n}" for n in range(12)] + ["slow row", "last row"]
EMBED = ("embed", "rows.txt", "--model", "file-embed", "--out", "rows.jsonl", "--in-flight", 1)


def settings(provider, receiver, *, memory_mb, quiet_ms):
    route = {"base_url": f"{provider.url}/v1", "check_models": False}
    waiting = {"entity": "{{ payload.id }}", "quiet_ms": quiet_ms, "max_wait_ms": quiet_ms}
    return {
        "kafka": {"partitions": 2},
        "worker": {"memory_mb": memory_mb},
        "sharing": {"cache_ttl_s": 280},
        "routes": {
            # With nothing cached, only its work folder can keep `embed` from paying again.
            "files": route | {"models": ["file-embed"], "embedding_ttl_s": 0},
            "main": route | {"embedding_ttl_s": 3600},
        },
        "prices": {"*": {"call": 1}},
        "tenants": {"default": {"budget_usd": 100_000}},
        "webhooks": {
            "prompt": hook(callback_url=receiver.url),
            "waiting": hook(callback_url=receiver.url, **waiting),
        },
    }


class Bank:
    """The provider's side: what it was asked, and what it answered and so was paid for."""

    def __init__(self, provider):
        self.asked, self.paid = Counter(), Counter()
        self.holding = True
        provider.hook = self._hook

    async def _hook(self, call, request):
        texts = call.inputs or [call.prompt]
        self.asked.update(texts)
        if self.holding and call.prompt == "refused":
            return error_for(call, 400)
        if self.holding and any(text.startswith("slow") for text in texts):
            await asyncio.Future()
        self.paid.update(texts)

    async def has(self, *texts):
        await eventually(lambda: all(text in self.asked for text in texts))


def event(name, body, url=CHAT):
    return {"v": 1, "id": name, "caller": "app", "url": url, "body": body}


def payment(text):
    return {"model": "sim-chat", "input": text, "tools": [MCP]}


def key(name):
    return {"idempotency-key": name}


async def spent(carpool):
    return (await carpool.get("/api/client/balance")).json["balance"]["spent_usd"]


async def finished_work(carpool):
    """Ask for everything that is answered at once, and return the answers."""
    asked = [
        (CHAT, chat("cached"), {}),
        (CHAT, chat("streamed", stream=True), {}),
        (CHAT, chat("kept"), {"x-carpool-cache-ttl-s": "3600"}),
        (CHAT, chat("keyed", temperature=1), key("keyed")),
        (RESPONSES, payment("paid"), key("paid")),
        (EMBEDDINGS, {"model": "sim-embed", "input": ["one", "two"]}, {}),
    ]
    answers = [await carpool.post(*request) for request in asked]
    assert [answer.status for answer in answers] == [200] * len(asked)
    return [(answer.headers["x-carpool-fingerprint"], answer.body) for answer in answers]


async def job_answer(carpool, url):
    async def ended():
        return (answer := await carpool.get(url)).status != 202 and answer

    return await eventually(ended)


async def journal(carpool):
    """The table's rows as plain data, so that this does not depend on today's types."""
    latest = {record.key: record.value for record in await carpool.records(carpool.topics.journal)}
    return [msgspec.msgpack.decode(value) for value in latest.values() if value]


async def test_what_the_first_release_left_is_finished_and_read(home, provider, monkeypatch):
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    release, bank = install(RELEASE, home / "release"), Bank(provider)
    Path("rows.txt").write_text("\n".join(TEXTS))
    purged = {"model": "purged-embed", "input": "purged"}
    keyed = [
        (CHAT, chat("slow keyed", temperature=1), key("slow keyed")),
        (RESPONSES, payment("slow payment"), key("slow payment")),
    ]

    async with Receiver() as receiver:
        values = settings(provider, receiver, memory_mb=8, quiet_ms=600_000)
        async with up(release, values) as old, AsyncExitStack() as stack:
            answers = await finished_work(old)
            done_job = (await old.post(CHAT, chat("done job", temperature=1), ASYNC)).json["url"]
            done_job_answer = await job_answer(old, done_job)
            await deliver(old, "prompt", "delivered", {"text": "delivered"})
            await receiver.has(1)
            await old.post(EMBEDDINGS, purged)
            await old.cli("purge", "--model", "purged-embed")
            await old.produce(event("refused", chat("refused")), b"not an event")
            await old.events(old.topics.dead_letters, at_least=2)
            await all_committed(old)
            await old.cli("replay", "--since", "1h", "--export", "recording.jsonl")

            receiver.status = 503
            await deliver(old, "prompt", "uncalled", {"text": "awaits its callback"})
            await deliver(old, "prompt", "asked", {"text": "slow hook"})
            await deliver(old, "waiting", "unasked", {"id": 1, "text": "unasked hook"})
            job = (await old.post(CHAT, chat("slow job", temperature=1), ASYNC)).json["url"]
            waiting = [asyncio.create_task(old.post(*request)) for request in keyed]
            many = {"model": "sim-embed", "input": ["one", "slow input"]}
            await old.produce(event("many", many, EMBEDDINGS))
            embed = await stack.enter_async_context(running(*EMBED, command=release))
            await bank.has("slow hook", "slow job", "slow keyed", "slow payment")
            await bank.has("slow input", "slow row")
            await eventually(lambda: len(receiver.tries) > 1)
            await old.produce(*(event(name, chat(text)) for name, text in EVENTS.items()))
            await bank.has(*EVENTS.values())
            await old.produce(*(event(name, chat(text)) for name, text in BACKLOG.items()))
            await all_committed(old)

            rows = await journal(old)
            flights = [each for row in rows for each in row.get("flights", {}).values()]
            assert {"body" in each for each in flights} == {True, False}
            assert any(each.get("acting") for each in flights)
            assert all(any(row.get(kind) for row in rows) for kind in ("held", "parked"))
            spent_before = await spent(old)
            embed.process.kill()
            await old.kill()
            await asyncio.gather(*waiting, return_exceptions=True)

        assert spent_before > 0 and "unasked hook" not in bank.asked
        assert list(home.glob("data/index/*.sqlite")) and list(home.glob("*rows.jsonl*/bodies"))
        bank.holding, receiver.status = False, 204
        values = settings(provider, receiver, memory_mb=512, quiet_ms=1)
        async with up(CARPOOL, values) as new:
            # The first of a request's final replies counts.
            async def finals():
                replies = reversed(await new.replies())
                found = {each["id"]: each for each in replies if each["caller"] == "app"}
                return found.keys() >= {"many", *EVENTS, *BACKLOG} and found

            replies = await eventually(finals)
            for name, text in (EVENTS | BACKLOG).items():
                assert said(replies[name]["body"]) == answer_for(text)
            assert len(replies["many"]["body"]["data"]) == 2
            assert said((await job_answer(new, job)).json).startswith(answer_for("slow job"))
            assert (await job_answer(new, done_job)).body == done_job_answer.body
            retried, repaid = [await new.post(*request) for request in keyed]
            assert said(retried.json).startswith(answer_for("slow keyed"))
            assert repaid.json["error"]["code"] == "outcome_unknown"

            await deliver(new, "prompt", "delivered", {"text": "a redelivery"})
            hooks = ("delivered", "awaits its callback", "slow hook", "unasked hook")
            wanted = set(map(answer_for, hooks))
            await eventually(lambda: {each.said for each in receiver.taken()} >= wanted)
            assert len({each.id for each in receiver.tries}) == len(hooks)

            assert await finished_work(new) == answers
            await new.post(EMBEDDINGS, purged)
            await new.cli(*EMBED)
            assert len(Path("rows.jsonl").read_text().splitlines()) == len(TEXTS)
            assert await spent(new) > spent_before + len(BACKLOG)

            letters = await new.cli("dlq", "list", "--json")
            assert "provider_error" in letters and "malformed" in letters
            await new.cli("dlq", "redrive", "--all")
            await eventually(lambda: bank.paid["refused"])
            assert "called" in await new.cli("audit", "--fingerprint", answers[0][0], "--json")
            await new.cli("replay", "--check", "recording.jsonl")
            recorded = await new.cli("replay", "--from", "recording.jsonl", "--raw")
            assert answer_for("keyed") in recorded
            assert answer_for("cached") in await new.cli("replay", "--since", "1h", "--raw")
            await all_committed(new)

        # Without the index, the release's long-lived answers come from their topic.
        shutil.rmtree(home / "data" / "index")
        async with up(CARPOOL, values) as rebuilt:
            assert (await job_answer(rebuilt, done_job)).body == done_job_answer.body
            assert (await finished_work(rebuilt))[2:] == answers[2:]

    # The two that were only cached may have expired by the end.
    twice = {text[:40] for text, times in bank.paid.items() if times > 1} - {"cached", "streamed"}
    assert twice == {"purged"}
    assert (bank.asked["slow payment"], bank.asked["a redelivery"]) == (1, 0)
