"""Discounts through real gateways, workers and Kafka, and the figures that they leave."""

import asyncio
import csv
import json

import pytest

from carpool.schemas.stored.audit import read_audit
from carpool.workflows.history.report import Report
from carpool.workflows.simulator import PRICE, BatchRules, answer_for, floats_for, send_frames
from tests.rigs.cluster import CHAT, chat, eventually, said
from tests.rigs.documents import APIS, questions
from tests.rigs.sdk_questions import ask_all

ECONOMY = {"x-carpool-tier": "economy"}
FOR_A_DAY = ECONOMY | {"x-carpool-timeout-s": "86400"}
ANTHROPIC = APIS["Anthropic"]


async def audited(cluster, usd):
    """The audit's total, once it has caught up with the provider's bill."""

    async def total():
        report = Report("")
        for record in await cluster.records(cluster.topics.audit):
            report.add(read_audit(record.value))
        return report.total().usd == pytest.approx(usd) and report.total()

    return await eventually(total, timeout_s=20)


async def test_sdks_share_prefixes_across_workers_and_the_report_matches_the_bill(
    carpool, provider
):
    provider.prompt_cache, provider.latency_s = ANTHROPIC.rules, 0.2
    routes = {"main": ANTHROPIC.route(provider.url)}
    cluster = await carpool(workers=2, routes=routes, prices={"*": PRICE})
    work = questions(2, 12)

    await ask_all(ANTHROPIC, cluster.url, work, clients=8, stream=True)

    assert sum(call.cached_tokens > 0 for call in provider.calls) >= 17
    await audited(cluster, provider.stats.usd)
    ran = await cluster.cli("audit", "--summary", "--by", "tenant,model,key,day", "--csv")
    (row,) = csv.DictReader(ran.out.splitlines())
    assert (row["tenant"], row["model"], row["requests"]) == ("default", ANTHROPIC.model, "24")
    assert float(row["usd"]) == pytest.approx(provider.stats.usd)
    stats = provider.stats
    undiscounted = (
        stats.prompt_tokens * PRICE["input"] + stats.completion_tokens * PRICE["output"]
    ) / 1e6
    assert float(row["usd"]) + float(row["saved_prefix_usd"]) == pytest.approx(undiscounted)


async def test_economy_requests_of_every_kind(carpool, provider):
    provider.batch_rules = BatchRules(takes_s=1e9)
    cluster = await carpool(route={"economy": ["flex", "batch"]}, prices={"*": PRICE})

    # Flex is refused inside a stream that has begun with an event of no content.
    async def refuse_in_the_stream(call, request):
        provider.hook = None
        refusal = {"error": {"code": "flex_unavailable", "message": "No room."}}
        events = ({"choices": [{"index": 0, "delta": {"role": "assistant"}}]}, refusal)
        frames = [b"data: %b\n\n" % json.dumps(each).encode() for each in events]
        return await send_frames(call, request, frames, interval_s=0.05)

    provider.hook = refuse_in_the_stream
    streamed = await cluster.post(
        CHAT, chat("streamed", stream=True, stream_options={"include_usage": True}), ECONOMY
    )
    assert b"[DONE]" in streamed.body and b"flex_unavailable" not in streamed.body
    assert [call.body["service_tier"] for call in provider.calls] == ["flex", "flex"]

    # An ordinary duplicate waits neither for flex,
    provider.flex = "full"
    patient = asyncio.create_task(cluster.post(CHAT, chat("shared"), FOR_A_DAY))
    await provider.wait_for_calls(3)
    assert said((await cluster.post(CHAT, chat("shared"))).json) == answer_for("shared")
    assert said((await patient).json) == answer_for("shared")

    # nor for a batch, be it alone or in a column.
    def embed(texts, headers=None):
        return cluster.post("/v1/embeddings", {"model": "sim-embed", "input": texts}, headers)

    texts = [f"text {number}" for number in range(40)]
    patient = asyncio.create_task(embed(texts, FOR_A_DAY))
    await eventually(lambda: sum(call.path == "/v1/batches" for call in provider.calls) == 4)
    for some in (texts[:1], texts[1:20]):
        assert [each["embedding"] for each in (await embed(some)).json["data"]] == [
            floats_for(text, 8) for text in some
        ]
    assert not patient.done()
    provider.batch_rules.takes_s = 0
    assert [each["embedding"] for each in (await patient).json["data"]] == [
        floats_for(text, 8) for text in texts
    ]
    await eventually(lambda: not any(id.startswith("file") for id in provider.account.objects))
    spent = provider.stats.usd

    provider.reset()

    # Merging is counted by the calls that the requests would have made.
    before = await audited(cluster, spent)
    await asyncio.gather(embed(["one", "request"]), *(embed(f"alone {n}") for n in range(20)))
    after = await audited(cluster, spent + provider.stats.usd)
    assert after.merged_calls - before.merged_calls == pytest.approx(
        21 - provider.stats.calls, abs=1
    )
