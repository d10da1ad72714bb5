"""One request's refusal is that request's, and everyone's is still found. On real Kafka."""

import json

import pytest
from aiohttp import web

from carpool.schemas.settings.environment import SetupError
from carpool.workflows.ingest import BatchJob, EmbedJob, run_job
from carpool.workflows.simulator import answer_body, error_for
from tests.rigs.cluster import CHAT, chat
from tests.workflows.ingest.rig import corpus, expected, jsonl, refusing, texts, write_jsonl

KEY = "sk-live-0123456789abcdefwxyz"


def run(cluster, job):
    return run_job(job, settings=cluster.settings, data_dir=cluster.folder)


def batch_of(folder, prompts, gemini=False):
    def request(prompt):
        if not gemini:
            return {"url": CHAT, "body": chat(prompt)}
        body = {"contents": [{"parts": [{"text": prompt}]}]}
        return {"url": "/v1beta/models/gemini-2.5-flash:generateContent", "body": body}

    rows = [{"custom_id": prompt} | request(prompt) for prompt in prompts]
    return BatchJob(write_jsonl(folder / "in.jsonl", rows), folder / "out.jsonl")


@pytest.mark.parametrize(("status", "gemini"), [(402, False), (403, False), (403, True)])
async def test_a_batch_goes_on_past_a_run_of_refusals(carpool, provider, tmp_path, status, gemini):
    async def hook(call, request):
        return error_for(call, status, "Not this one.") if "bad" in call.prompt else None

    provider.hook = hook
    route = {"kind": "gemini", "base_url": provider.url} if gemini else {}
    cluster = await carpool(route=route | {"max_concurrency": 1})
    job = batch_of(tmp_path, [f"bad {n}" for n in range(12)] + ["good", "fine"], gemini)
    await run(cluster, job)
    responses = [row["response"] for row in jsonl(job.out)]
    assert [each["status_code"] for each in responses] == [status] * 12 + [200] * 2
    assert responses[0]["body"]["error"]["message"] == "Not this one."


@pytest.mark.parametrize(("status", "said"), [(402, "is spent"), (403, "check its key")])
async def test_a_refusal_of_everything_stops_a_file(carpool, provider, tmp_path, status, said):
    async def hook(call, request):
        return error_for(call, status, "No.")

    provider.hook = hook
    cluster = await carpool()
    with pytest.raises(SetupError, match=said):
        await run(cluster, EmbedJob(*corpus(tmp_path, texts(200)), model="sim-embed"))
    job = batch_of(tmp_path, texts(20))
    with pytest.raises(SetupError, match=said):
        await run(cluster, job)


async def test_a_402_for_a_large_request_stops_no_small_one(carpool, provider):
    async def hook(call, request):
        if call.body.get("max_tokens", 65536) > 100:
            return error_for(call, 402, "You can only afford 100.")

    provider.hook = hook
    cluster = await carpool()
    caps = [65536, 10, 65536, 4096, 2048, 11]
    got = [await cluster.post(CHAT, chat("a", max_tokens=cap)) for cap in caps]
    assert [each.status for each in got] == [402, 200, 402, 402, 402, 200]
    assert got[0].json["error"]["message"] == "You can only afford 100."


@pytest.mark.parametrize("bad_rows", [range(7, 200, 40), range(5)], ids=["apart", "together"])
async def test_texts_that_always_get_a_500_fail_alone(carpool, provider, tmp_path, bad_rows):
    own = texts(200)
    provider.hook = refusing([own[row] for row in bad_rows], 500)
    cluster = await carpool(route={"outage_wait_s": 0, "max_attempts": 3})
    source, out = corpus(tmp_path, own)
    progress = await run(cluster, EmbedJob(source, out, model="sim-embed"))
    assert jsonl(out) == [row for n, row in enumerate(expected(own)) if n not in bad_rows]
    assert progress.summary.failed == 5


async def test_embeddings_that_go_whole_are_probed_too(carpool, provider):
    provider.hook = refusing(bad := texts(7), 403)
    cluster = await carpool()
    for text in bad:
        body = {"model": "sim-embed", "input": [text], "late_chunking": True}
        assert (await cluster.post("/v1/embeddings", body)).status == 403


async def test_a_403_comes_as_it_was_sent_but_for_the_key(carpool, provider, monkeypatch):
    def body(*keys):
        return json.dumps({"error": {"message": "Half \udcad, skip... for " + " ".join(keys)}})

    async def hook(call, request):
        text = body(KEY, "sk-live****wxyz", "...wxyz", KEY[:20])
        return web.json_response(text=text, status=403)

    monkeypatch.setenv("TEST_ROUTE_KEY", KEY)
    provider.hook = hook
    cluster = await carpool(route={"api_key_env": "TEST_ROUTE_KEY"})
    for _ in range(2):
        got = await cluster.post(CHAT, chat("a"))
        assert (got.status, got.body.decode()) == (403, body(*["[redacted]"] * 4))
        assert got.headers["content-type"] == "application/json"
    assert len(provider.calls) == 2  # The same request again is no new evidence.


async def test_a_batch_keeps_an_error_with_a_lone_surrogate(carpool, provider, tmp_path):
    body = {"error": {"message": "Half \udcad"}}

    async def hook(call, request):
        return web.json_response(body, status=400)

    provider.hook = hook
    await run(await carpool(), job := batch_of(tmp_path, ["a"]))
    assert [row["response"]["body"] for row in jsonl(job.out)] == [body]


async def test_a_model_list_refuses_a_name_only_after_a_call_has(carpool, provider):
    async def hook(call, request):
        if call.model == "unlisted":
            return web.json_response(answer_body(call))
        if call.model == "misspelt":
            return error_for(call, 404, "The model misspelt does not exist.")

    provider.hook = hook
    cluster = await carpool()
    assert (await cluster.post(CHAT, chat("a", model="unlisted"))).status == 200
    first, second = [await cluster.post(CHAT, chat(each, model="misspelt")) for each in "ab"]
    assert (first.status, second.status, len(provider.calls)) == (404, 404, 2)
    assert second.json["error"]["code"] == "model_not_found"
