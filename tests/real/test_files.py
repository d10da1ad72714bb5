"""The file commands on a real model server."""

import json

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from tests.real.conftest import CHAT_MODEL, EMBEDDING_MODEL
from tests.rigs.cluster import Cluster
from tests.workflows.ingest.rig import EMBEDDINGS, command, corpus, jsonl

pytestmark = [pytest.mark.real, pytest.mark.timeout(1800)]


async def test_texts_that_are_too_long_fail_alone_and_every_call_is_counted(
    kafka, embedding_server, tmp_path
):
    calls, too_long = [], range(7, 639, 130)
    texts = [f"Invoice {n} is due." + " word" * 2000 * (n in too_long) for n in range(639)]
    source, out = corpus(tmp_path, texts)

    async def relay(request):
        calls.append(await request.json())
        async with aiohttp.request("POST", embedding_server + EMBEDDINGS, json=calls[-1]) as got:
            return web.json_response(await got.json(), status=got.status)

    (app := web.Application()).router.add_post(EMBEDDINGS, relay)
    async with Server(app) as counter:
        url = f"http://127.0.0.1:{counter.port}"
        async with Cluster(kafka, url, tmp_path, route={"check_models": False}) as cluster:
            args = command(source, out, "--json", "--max-errors", 5, model=EMBEDDING_MODEL)
            ran = await cluster.cli(*args)
            seen = len(calls)
            got = await cluster.post(EMBEDDINGS, {"model": EMBEDDING_MODEL, "input": texts[:9]})
    assert ran.code == 0, ran.err
    assert (len(jsonl(out)), json.loads(ran.out)["calls"]) == (634, seen)
    assert "input[7]: " in got.json["error"]["message"]


async def test_map_gives_the_schemas_fields(kafka, chat_server, tmp_path):
    source, out = corpus(tmp_path, ["I love it", "It broke", "I love it"])
    fields = {"mood": {"type": "string", "enum": ["good", "bad"]}}
    schema = {"type": "object", "properties": fields, "required": ["mood"]}
    (file := tmp_path / "schema.json").write_text(json.dumps(schema))
    asking = "--model", CHAT_MODEL, "--prompt", "Is this good or bad? {{ text }}", "--schema", file
    async with Cluster(kafka, chat_server, tmp_path, gateways=0) as cluster:
        ran = await cluster.cli("map", source, *asking, "--out", out, "--json")
    assert (ran.code, json.loads(ran.out)["sent"]) == (0, 2), ran.err
    assert [row["mood"] in ("good", "bad") for row in jsonl(out)] == [True] * 3
