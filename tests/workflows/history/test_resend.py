import asyncio
import json
from contextlib import closing

import pytest
from aiohttp import web

from carpool.client.history import Filter
from carpool.schemas.settings.models import Settings
from carpool.workflows.history.archive import Archive
from carpool.workflows.history.recording import load
from carpool.workflows.history.resend import Resend
from carpool.workflows.simulator import answer_body, answer_for, error_for
from tests.rigs.cluster import CHAT, chat, said
from tests.workflows.history.mixed import EMBED, embed, lines


async def test_sending_again_asks_first_reports_changes_and_touches_nothing_live(
    carpool, provider, monkeypatch
):
    monkeypatch.setenv("TEST_HOOK_TOKEN", "token")
    monkeypatch.setenv("TEST_CALLBACK_SECRET", "whsec_" + "a" * 32)
    hook = {"scheme": "token", "header": "x-token", "secret_env": "TEST_HOOK_TOKEN"}
    hook |= {"callback_url": f"{provider.url}/done", "callback_secret_env": "TEST_CALLBACK_SECRET"}
    later = False

    async def drift(call, request):
        if call.path == "/done":
            return web.Response()
        if later and call.prompt == "drifts":
            call.text = "Something \x1b[2J else"
        if later and call.prompt == "fails":
            return error_for(call, 400)
        if later and call.inputs:
            body = answer_body(call)
            for row, text in zip(body["data"], call.inputs, strict=True):
                row["embedding"] = [1.0] * 8 if text.endswith("moves") else row["embedding"]
            return web.json_response(body)

    provider.hook = drift
    cluster = await carpool(
        prices={"sim-*": {"input": 10_000, "output": 10_000}},
        webhooks={"notes": hook | {"body": chat("hook")}},
        sharing={"cache_ttl_s": 3600},
    )
    for prompt in ("steady", "drifts", "drifts", "fails"):
        await cluster.post(CHAT, chat(prompt))
    await cluster.post(CHAT, chat("streams", stream=True, stream_options={"include_usage": True}))
    await cluster.post(EMBED, embed("stays", "moves"))
    await cluster.post(EMBED, embed("x", "y"), {"idempotency-key": "once"})
    await cluster.post("/webhooks/notes", {}, {"x-token": "token"})
    await provider.wait_for_calls(8, 60)  # The last is the callback.
    billed = provider.stats.prompt_tokens + provider.stats.completion_tokens
    await cluster.post("/v1/responses", {"model": "sim-chat", "input": "a", "background": True})
    for parts in (cluster.gateways, cluster.workers):
        await parts.pop().stop()
    topics = cluster.topics
    live = topics.requests, topics.results, topics.kept, topics.replies("default")
    before = [len(await cluster.records(topic)) for topic in live]
    calls, later = provider.stats.calls, True

    declined = await cluster.cli("replay", "--send", stdin=b"")
    assert declined.code == 1 and provider.stats.calls == calls
    assert f"5 prompts and 4 embedding inputs, which took {billed} tokens" in declined.err
    assert f"about ${billed / 100:.4f}" in declined.err and "Nothing was sent" in declined.err

    ran = await cluster.cli("replay", "--send", "--json", stdin=b"y\n")
    assert ran.out, ran.err
    found = {each["verdict"]: each for each in lines(ran) if "similarity" not in each}
    assert (
        sorted(each["verdict"] for each in lines(ran))
        == ["changed"] * 2 + ["failed"] + ["same"] * 5
    )
    assert (found["changed"]["before"], found["changed"]["requests"]) == (answer_for("drifts"), 2)
    assert found["changed"]["after"] == "Something \x1b[2J else"
    assert "Leaving out 1 request" in ran.err and ran.code == 1
    again = provider.calls[calls:]
    prompts = sorted(call.prompt for call in again if not call.inputs)
    assert prompts == ["drifts", "fails", "hook", "steady", "streams"]
    assert sum(len(call.inputs) for call in again) == 4

    shown = await cluster.cli(
        "replay", "--send", "--yes", "--fingerprint", found["changed"]["fingerprint"]
    )
    assert shown.code == 0 and "0 the same, 1 changed, 0 failed" in shown.err
    assert f"  - {answer_for('drifts')}\n  + Something \\x1b[2J else\n" in shown.out

    assert [len(await cluster.records(topic)) for topic in live] == before
    assert [call.path for call in provider.calls].count("/done") == 1
    totals = json.loads((await cluster.cli("audit", "--summary", "--json")).out)
    assert totals["calls"] == provider.stats.calls - 1
    await cluster.add_worker()
    await cluster.add_gateway()
    cached = await cluster.post(CHAT, chat("drifts"))
    assert (cached.headers["x-carpool-served"], said(cached.json)) == (
        "cached",
        answer_for("drifts"),
    )


async def test_a_provider_that_is_down_fails_the_comparison_rather_than_hanging(carpool, provider):
    cluster = await carpool(route={"outage_wait_s": 0})
    await asyncio.gather(*(cluster.post(CHAT, chat(f"prompt {n}")) for n in range(40)))
    await cluster.events(cluster.topics.audit, at_least=40)
    await provider.stop()

    ran = await cluster.cli("replay", "--send", "--yes")

    assert ran.code == 1 and "0 the same, 0 changed, 40 failed. It took 0 calls" in ran.err
    assert "an unknown amount" in ran.err and ran.out.count("+ provider_unavailable") == 40


async def test_the_quote_takes_a_list_price_for_a_model_with_no_other(carpool, provider, tmp_path):
    cluster = await carpool()
    await cluster.post(CHAT, chat("What did this cost?", model="gpt-5.4-mini"))
    await cluster.workers.pop().stop()
    await cluster.cli("replay", "--export", path := tmp_path / "run.jsonl")
    settings = Settings(routes={"main": {"base_url": "https://api.openai.com/v1"}})

    with closing(Archive()) as archive:
        load(archive, path, Filter())
        quote = Resend(archive, settings).quote()

    usd = (0.75 * provider.stats.prompt_tokens + 4.5 * provider.stats.completion_tokens) / 1e6
    assert (quote.generations, quote.all_priced, quote.usd) == (1, True, pytest.approx(usd))
