"""`carpool map`, and what it and `batch` carry from one run to the next."""

import csv
import json
import time

import pyarrow
import pyarrow.parquet
import pytest
from aiohttp import web

from carpool.schemas.settings.environment import SetupError
from carpool.workflows.ingest import BatchJob, MapJob, run_job, work
from carpool.workflows.simulator import answer_body, answer_for
from tests.rigs.cluster import CHAT, Cluster, chat
from tests.workflows.ingest.rig import jsonl, on_the_shared_loop, texts, write_jsonl

pytestmark = on_the_shared_loop
FIELDS = {"topic": {"type": "string", "minLength": 2}, "score": {"type": "integer"}}
SCHEMA = {"type": "object", "properties": FIELDS, "required": ["topic", "score"]}


def answering(text_for):
    async def hook(call, request):
        call.text = text_for(call.prompt)
        return web.json_response(answer_body(call))

    return hook


def prompts(rig):
    return sorted(call.prompt for call in rig.provider.calls)


async def run(rig, job, **options):
    """What the run asked the provider."""
    rig.provider.reset()
    await run_job(job, settings=rig.cluster.settings, data_dir=rig.cluster.folder, **options)
    return prompts(rig)


async def test_a_spreadsheet_gets_an_answer_for_each_row_and_equal_prompts_are_asked_once(
    rig, tmp_path
):
    a, b = texts(2)
    source, out = tmp_path / "in.csv", tmp_path / "out.csv"
    rows = f"Export;;\r\n;;\r\nSKU;Product Name;Note\r\n1;{a};=1+1\r\n;;\r\n2;{b};-5\r\n3;{a};\r\n"
    source.write_bytes(rows.encode("utf-16"))
    rig.provider.hook = answering(lambda prompt: f"@{prompt}")
    prompt = "Tag {{ product_name }}"
    ran = await rig.cluster.cli(
        "map", source, "--model", "sim-chat", "--prompt", prompt, "--out", out
    )
    assert ran.code == 0, ran.err
    assert list(csv.reader(out.read_text().splitlines())) == [
        ["SKU", "Product Name", "Note", "answer"],
        ["1", a, "'=1+1", f"'@Tag {a}"],
        ["2", b, "-5", f"'@Tag {b}"],
        ["3", a, "", f"'@Tag {a}"],
    ]
    assert prompts(rig) == [f"Tag {a}", f"Tag {b}"]


async def test_a_schema_gives_typed_columns_and_an_answer_that_breaks_it_is_asked_again(
    rig, tmp_path
):
    own = texts(4)
    said = [
        '{"topic": "tea", "score": 1}',
        '```json\n{"topic": "milk", "score": 2}\n```',
        '{"topic": "x", "score": 3}',
        "I cannot say",
    ]
    rig.provider.hook = answering(lambda prompt: said[own.index(prompt)])
    source = write_jsonl(tmp_path / "in.jsonl", [{"text": each, "tags": [1]} for each in own])
    (schema := tmp_path / "schema.json").write_text("\ufeff" + json.dumps(SCHEMA))
    out = tmp_path / "out.parquet"
    args = "map", source, "--model", "sim-chat", "--prompt", "{{ text }}", "--schema", schema
    ran = await rig.cluster.cli(*args, "--out", out)
    assert ran.code == 1 and "line 3: The contents of the answer break the schema" in ran.err
    assert "line 4: The answer is not a JSON object" in ran.err
    table = pyarrow.parquet.read_table(out)
    assert table.to_pylist() == [
        {"text": own[0], "tags": [1], "topic": "tea", "score": 1},
        {"text": own[1], "tags": [1], "topic": "milk", "score": 2},
    ]
    assert table.schema.metadata[b"carpool.model"] == b"sim-chat"

    said[2:] = said[:2]
    job = MapJob(source, out, model="sim-chat", prompt="{{ text }}", schema=SCHEMA)
    assert await run(rig, job) == own[2:]
    assert pyarrow.parquet.read_table(out)["score"].to_pylist() == [1, 2, 1, 2]


@pytest.mark.parametrize("model", ["sim-chat", "gemini-flash"])
async def test_the_provider_is_held_to_a_schema_that_it_can_enforce(rig, tmp_path, model):
    schema = SCHEMA | {"properties": FIELDS | {"topic": {"type": "string"}}}
    said = iter(['{"topic": 1}', '{"topic": "tea", "score": 1}'])
    rig.provider.hook = answering(lambda _: next(said))
    source = write_jsonl(tmp_path / "in.jsonl", [{"text": texts(1)[0]}])
    out = tmp_path / "out.jsonl"
    await run(rig, MapJob(source, out, model=model, prompt="{{ text }}", schema=schema, keep=()))
    assert jsonl(out) == [{"topic": "tea", "score": 1}]


async def test_the_next_run_pays_only_for_what_changed(rig, tmp_path, monkeypatch):
    own, (edited,) = texts(5), texts(1)
    source, out = tmp_path / "in.jsonl", tmp_path / "out.jsonl"

    def job(rows, **options):
        write_jsonl(source, [{"text": each} for each in rows])
        return MapJob(source, out, **{"model": "sim-chat", "prompt": "{{ text }}"} | options)

    assert await run(rig, job(own)) == own
    before = jsonl(out)
    own = [edited, *own[:0:-1]]
    assert await run(rig, job(own)) == [edited]
    assert jsonl(out)[1:] == before[:0:-1]
    everything = sorted(own)
    assert await run(rig, job(own, model="sim-other")) == everything
    assert await run(rig, job(own, schema=SCHEMA)) == everything
    assert await run(rig, job(own, model="gemini-flash")) == everything
    assert await run(rig, job(own)) == []
    assert await run(rig, job(own), fresh=True) == everything
    await rig.purge("--model", "sim-chat")
    assert await run(rig, job(own)) == everything
    monkeypatch.setattr(work, "CARRIED_S", 0)
    time.sleep(0.01)
    assert await run(rig, job(own)) == everything
    kept = sum(each.stat().st_size for each in tmp_path.glob("out.jsonl.work/bodies*"))
    assert 0 < kept < 5 * 600


async def test_a_batch_carries_over_only_answers_that_stay_true(rig, tmp_path):
    fixed, sampled, searching, unknown, cut, edited = texts(6)
    bodies = [
        chat(fixed),
        chat(sampled, temperature=1),
        chat(searching, web_search_options={}),
        chat(unknown, temperature=1, plugins=[{"id": "web"}]),
        chat(cut, temperature=1),
    ]

    async def hook(call, request):
        body = answer_body(call)
        if call.prompt == cut:
            body["choices"][0]["finish_reason"] = "length"
        return web.json_response(body)

    def job():
        lines = [{"custom_id": n, "url": CHAT, "body": body} for n, body in enumerate(bodies)]
        return BatchJob(write_jsonl(tmp_path / "in.jsonl", lines), tmp_path / "out.jsonl")

    rig.provider.hook = hook
    assert len(await run(rig, job())) == 5
    before = jsonl(tmp_path / "out.jsonl")
    bodies.append(chat(edited))
    assert await run(rig, job()) == [searching, unknown, cut, edited]
    assert jsonl(tmp_path / "out.jsonl")[:2] == before[:2]


async def test_nothing_is_carried_to_another_tenant_or_past_a_cache_that_is_off(
    rig, kafka, tmp_path
):
    source = write_jsonl(tmp_path / "in.jsonl", [{"text": (text := texts(1)[0])}])
    tenants = {"a": {}, "b": {}, "off": {"cache_ttl_s": 0}}
    async with Cluster(kafka, rig.provider.url, tmp_path, gateways=0, tenants=tenants) as cluster:
        calls = []
        for tenant in ("a", "b", "a", "off", "off"):
            job = MapJob(source, tmp_path / "out.jsonl", model="sim-chat", prompt="{{ text }}")
            ran = await run_job(job, settings=cluster.settings, data_dir=tmp_path, tenant=tenant)
            calls.append(ran.summary.sent)
    assert calls == [1, 1, 0, 1, 1]
    assert jsonl(tmp_path / "out.jsonl")[0]["answer"].startswith(answer_for(text))


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"prompt": "Tag {text}"}, "double braces"),
        ({"prompt": "{{ text"}, "--prompt: unexpected end"),
        ({"prompt": "{{ text }} {{ body }}"}, "no column 'body'.*'text', 'score'"),
        ({"schema": {"type": "string"}}, "must describe an object"),
        (
            {"schema": {"properties": {"a": {"type": "word"}}}},
            "Schema: at /properties/a/type.*word",
        ),
        ({"schema": {"properties": {"a": {"$ref": "b.json"}}}}, "not valid JSON Schema.*b.json"),
        ({"schema": SCHEMA}, "has a column 'score', and so would the answers"),
    ],
)
async def test_what_cannot_work_is_refused_before_anything_starts(tmp_path, options, said):
    (source := tmp_path / "in.csv").write_text("text,score\none,1\n")
    with pytest.raises(SetupError, match=said):
        MapJob(source, tmp_path / "out.csv", **{"model": "m", "prompt": "{{ text }}"} | options)


async def test_a_file_with_a_bad_row_is_still_asked_again_when_fresh_or_old(
    rig, tmp_path, monkeypatch
):
    own = texts(2)
    source = write_jsonl(tmp_path / "in.jsonl", [{"text": each} for each in [*own, ""]])

    def job():
        options = {"model": "sim-chat", "prompt": "{{ text }}", "temperature": 1}
        return MapJob(source, tmp_path / "out.jsonl", **options)

    assert await run(rig, job()) == own
    assert await run(rig, job()) == []
    assert await run(rig, job(), fresh=True) == own
    assert await run(rig, job()) == []
    monkeypatch.setattr(work, "CARRIED_S", 0)
    await run(rig, job())
    ran = await run_job(job(), settings=rig.cluster.settings, data_dir=rig.cluster.folder)
    assert ran.summary.resumed == 0


async def test_a_kept_column_is_not_lost_under_the_name_of_the_answer(rig, tmp_path):
    (source := tmp_path / "in.csv").write_text(f"text,Answer\n{texts(1)[0]},mine\n")
    out = tmp_path / "out.jsonl"
    job = MapJob(source, out, model="sim-chat", prompt="{{ text }}", keep=["answer"])
    await run(rig, job)
    (row,) = jsonl(out)
    assert list(row) == ["Answer", "answer"] and row["Answer"] == "mine"
