"""Several files, kept columns, dry runs and bad rows, through the commands."""

import asyncio
import gzip
import json
import sqlite3
from datetime import date

import pandas
import pyarrow
import pyarrow.parquet
import pytest
from aiohttp import web

from carpool.schemas.events import wire
from carpool.schemas.planning.planner import Planner
from carpool.workflows.ingest import BatchJob, EmbedJob, run_job
from carpool.workflows.simulator import answer_body, answer_for, error_for, vector_for
from tests.rigs.cluster import CHAT, Cluster, chat, said
from tests.workflows.ingest.rig import (
    EMBEDDINGS,
    command,
    corpus,
    expected,
    jsonl,
    on_the_shared_loop,
    refusing,
    texts,
    vectors_for,
    write_jsonl,
)

pytestmark = on_the_shared_loop


def run(rig, job, **options):
    return run_job(job, settings=rig.cluster.settings, data_dir=rig.cluster.folder, **options)


async def test_files_of_every_kind_go_into_one_output(rig, tmp_path):
    own, folder = texts(7), tmp_path / "parts"
    folder.mkdir()
    frame = pandas.DataFrame({"id": [0, 1], "text": own[:2], "title": ["zero", "one"]})
    frame.set_index("id").to_parquet(folder / "0.parquet")
    (folder / "1.txt").write_bytes(f"ID\tText\tTitle\r\n2\t{own[2]}\ttwo\r\n".encode("utf-16"))
    (folder / "2.json").write_text(json.dumps([{"id": 3, "text": own[3], "title": 3}], indent=2))
    table = f"Export\n\nid;title;text\n;;\n4;four;{own[4]}\n5;caf\xe9;{own[5]}\n".encode("cp1252")
    (packed := tmp_path / "more.csv.gz").write_bytes(gzip.compress(table))
    piped = json.dumps({"id": 4, "text": own[6], "title": None}).encode()
    out = tmp_path / "out.parquet"
    more = packed, "-", "--keep", "title", "--max-errors", 1

    ran = await rig.cluster.cli(*command(folder, out, *more), stdin=piped)

    assert ran.code == 0, ran.err
    assert "more.csv.gz: line 6: The row has a byte that is not utf-8" in ran.err
    assert "The ids are not unique" in ran.err and "line 1 of stdin" in ran.err
    assert pyarrow.parquet.read_table(out).to_pydict() == {
        "id": ["0", "1", "2", "3", "4", "4"],
        "title": ["zero", "one", "two", "3", "four", None],
        "embedding": vectors_for([*own[:5], own[6]]),
    }
    (failed,) = jsonl(tmp_path / "out.parquet.errors")
    assert (failed["file"], failed["line"], failed["id"]) == (str(packed), 6, "5")
    assert not (tmp_path / "out.parquet.work").exists()


async def test_kept_columns_keep_their_types_and_parquet_names_the_model(rig, tmp_path):
    own, source, out = texts(3), tmp_path / "in.parquet", tmp_path / "out.parquet"
    columns = {
        "chunk_id": pyarrow.array([7, 8, 9], pyarrow.int16()),
        "text": [own[0], None, own[2]],
        "day": [date(2026, 1, n) for n in (1, 2, 3)],
        "at": pyarrow.array([1, 2, 3], pyarrow.timestamp("ns")),
        "meta": [{"tags": ["a"]}, None, {"tags": []}],
    }
    pyarrow.parquet.write_table(given := pyarrow.table(columns), source)

    progress = await run(rig, EmbedJob(source, out, model="sim-embed", keep=None))

    assert not progress.succeeded and "'chunk_id'" in progress.summary.notices[0]
    table = pyarrow.parquet.read_table(out)
    assert table.select(list(columns)).equals(pyarrow.parquet.read_table(source).take([0, 2]))
    assert (table.column_names, table["id"].to_pylist()) == (
        ["id", *given.column_names, "embedding"],
        [1, 3],
    )
    assert table.schema.metadata[b"carpool.model"] == b"sim-embed"
    await run(rig, EmbedJob(source, out := tmp_path / "o.jsonl", model="sim-embed", keep=None))
    assert jsonl(out)[0]["day"] == "2026-01-01" and jsonl(out)[0]["at"].endswith(".000000001")


async def test_rows_far_apart_share_a_vector_and_a_column_takes_every_rows_type(rig, tmp_path):
    own = texts(50)
    rows = [{"id": n, "text": own[n % 50], "n": n, "empty": {}} for n in range(5000)]
    rows[-1] |= {"n": 0.5, "late": ["x"]}
    source, out = write_jsonl(tmp_path / "in.jsonl", rows), tmp_path / "out.parquet"
    await run(rig, EmbedJob(source, out, model="sim-embed", keep=["N", "late", "empty"]))
    got = pyarrow.parquet.read_table(out).to_pydict()
    assert got["embedding"] == vectors_for(own) * 100 and rig.billed == 50
    assert (got["id"], got["N"][-2:]) == (list(range(5000)), [4998, 0.5])
    assert (got["late"][-2:], got["empty"][0]) == ([None, ["x"]], "{}")


async def test_a_batch_reads_an_array_in_utf_16_and_compressed_lines(rig, tmp_path):
    lines = [{"custom_id": each, "url": CHAT, "body": chat(each)} for each in texts(3)]
    (first := tmp_path / "a.json").write_text(json.dumps(lines[:1], indent=2), "utf-16")
    rest = f"\ufeff{json.dumps(lines[1])}\r\n\r\n".encode() + b'{"custom_id": "\xff"}\n'
    (second := tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(rest))
    out, piped = tmp_path / "out.jsonl", json.dumps(lines[2]).encode()
    ran = await rig.cluster.cli("batch", first, second, "-", "--out", out, stdin=piped)
    assert ran.code == 1 and "b.jsonl.gz: line 3: The row has a byte" in ran.err
    rows = jsonl(out)
    assert len({row["id"] for row in rows}) == 4 and rows.pop(2)["response"] is None
    assert [said(row["response"]["body"]) for row in rows] == [
        answer_for(each["custom_id"]) for each in lines
    ]


async def test_a_dry_run_counts_what_is_paid_for_and_calls_nobody(rig, kafka, tmp_path):
    own = [each.ljust(398, ".") for each in texts(10)]
    source, out = corpus(tmp_path, own[:4])
    options = {"route": {"embedding_ttl_s": 3600}, "prices": {"sim-embed": {"input": 1000}}}
    async with Cluster(kafka, rig.provider.url, tmp_path, gateways=0, **options) as cluster:
        job = EmbedJob(source, out, model="sim-embed")
        await run_job(job, settings=cluster.settings, data_dir=tmp_path)
        await cluster.workers.pop().stop()
        corpus(tmp_path, [*own, *own, ""])
        before = rig.provider.stats.calls, out.read_bytes(), set(tmp_path.iterdir())
        ran = await cluster.cli(*command(source, out, "--dry-run", "--json"))
        asking = "--model", "sim-chat", "--prompt", "{{ text }}", "--out", tmp_path / "map.csv"
        unpriced = await cluster.cli("map", source, *asking, "--dry-run")
    assert ran.code == 0, ran.err
    counts = {"rows": 21, "failed": 1, "distinct": 10, "paid_for": 4, "to_send": 6, "tokens": 600}
    assert json.loads(ran.out).items() >= counts.items()
    assert round(json.loads(ran.out)["usd"], 6) == 0.6
    assert "To send           10" in unpriced.out and "Add sim-chat to [prices]" in unpriced.out
    assert (rig.provider.stats.calls, out.read_bytes(), set(tmp_path.iterdir())) == before


async def test_a_work_folder_of_the_first_release_is_resumed(rig, tmp_path):
    source, out = corpus(tmp_path, own := texts(3))
    (folder := tmp_path / "vectors.jsonl.work").mkdir()
    (folder / "bodies").write_bytes(b"".join(vector_for(each, 8) for each in own[:2]) + b"torn")
    planner, options = (
        Planner(rig.cluster.settings.policy()),
        wire.write_options({"url": EMBEDDINGS}),
    )
    db = sqlite3.connect(folder / "index.sqlite")
    db.executescript("""
        CREATE TABLE run (caller TEXT, next_offset INTEGER, size INTEGER);
        CREATE TABLE answers (key TEXT UNIQUE, at REAL, status INTEGER, tokens INTEGER,
            model TEXT, error TEXT, start INTEGER, size INTEGER);
        INSERT INTO run VALUES ('file-0123456789abcdef', NULL, 64);
        PRAGMA user_version = 1;
    """)
    for number, (text, error) in enumerate(zip(own, ["", "", '{"code":"x"}'], strict=True)):
        plan = planner.plan(options, wire.encode({"model": "uncached-old", "input": [text]}))
        row = f"{plan.fingerprint[:32]}v", 1.7e9, 200, 5, "m", error, 32 * number, 32
        db.execute("INSERT INTO answers VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)
    db.commit()
    db.close()

    await run(rig, EmbedJob(source, out, model="uncached-old"))

    assert (jsonl(out), rig.sent, folder.exists()) == (expected(own), own[2:], False)


@pytest.mark.parametrize("model", ["sim-counted", "uncached-counted"])
async def test_calls_that_are_refused_are_counted_too(rig, tmp_path, model):
    await rig.embed(texts(1), model=model)
    rig.provider.reset()
    source, out = corpus(tmp_path, own := texts(639))
    rig.provider.hook = refusing(own[7::130])
    summary = (await run(rig, EmbedJob(source, out, model=model))).summary
    assert (summary.failed, len(jsonl(out))) == (5, 634)
    assert summary.calls == rig.provider.stats.calls > 20


async def test_a_call_that_asks_for_base64_in_vain_is_counted_too(rig, tmp_path):
    async def only_floats(call, _):
        return error_for(call, 400) if call.body.get("encoding_format") == "base64" else None

    await rig.embed(texts(1), model="sim-floats-only")
    rig.provider.reset()
    rig.provider.hook = only_floats
    source, out = corpus(tmp_path, texts(1))
    summary = (await run(rig, EmbedJob(source, out, model="sim-floats-only"))).summary
    assert summary.calls == rig.provider.stats.calls == 2


async def test_a_resume_never_mixes_in_a_replaced_models_vectors(rig, kafka, tmp_path):
    async def replaced(call, request):
        call.inputs = [f"new {each}" for each in call.inputs]
        return web.json_response(answer_body(call))

    async def embed(*rows):
        await asyncio.sleep(0.1)
        job = EmbedJob(*corpus(tmp_path, rows), model="sim-embed")
        return (await run_job(job, settings=cluster.settings, data_dir=tmp_path)).summary

    own, rules = texts(4), {"sharing": {"cache_ttl_s": 0.05}}
    async with Cluster(kafka, rig.provider.url, tmp_path, gateways=0, **rules) as cluster:
        await embed(*own[:3], "")
        assert (await embed(*own[:3], "")).resumed == 3
        rig.provider.hook = replaced
        summary = await embed(*own)
    assert "The model has changed" in summary.notices[0]
    assert jsonl(tmp_path / "vectors.jsonl") == expected([f"new {each}" for each in own])


async def test_a_resumed_batch_checks_each_model_whatever_its_first_line_is(rig, kafka, tmp_path):
    async def replaced(call, request):
        if call.model == "sim-second":
            call.inputs = [f"new {each}" for each in call.inputs]
            return web.json_response(answer_body(call))

    a, b = texts(2)
    lines = [
        {"custom_id": "chat", "url": CHAT, "body": chat(a)},
        {"custom_id": "a", "url": EMBEDDINGS, "body": {"model": "sim-embed", "input": a}},
        {"custom_id": "b", "url": EMBEDDINGS, "body": {"model": "sim-second", "input": b}},
        {"custom_id": "bad"},
    ]
    source, out = write_jsonl(tmp_path / "in.jsonl", lines), tmp_path / "out.jsonl"
    rules = {"sharing": {"cache_ttl_s": 0.05}}
    async with Cluster(kafka, rig.provider.url, tmp_path, gateways=0, **rules) as cluster:
        for hook in (None, replaced):
            rig.provider.hook = hook
            await asyncio.sleep(0.1)
            await run_job(BatchJob(source, out), settings=cluster.settings, data_dir=tmp_path)
    vectors = [row["response"]["body"]["data"][0]["embedding"] for row in jsonl(out)[1:3]]
    assert vectors == vectors_for([a, f"new {b}"])


@pytest.mark.parametrize(
    ("id_column", "wanted"), [(None, {"id": "7"}), ("doc", {"id": "d1", "Id": "7"})]
)
async def test_the_id_keeps_its_name_and_value_however_keep_is_spelt(
    rig, tmp_path, id_column, wanted
):
    (source := tmp_path / "in.csv").write_text(f"Id,doc,text\n7,d1,{(text := texts(1)[0])}\n")
    out = tmp_path / "out.jsonl"
    job = EmbedJob(source, out, model="sim-embed", id_column=id_column, keep=["ID"])
    await run_job(job, settings=rig.cluster.settings, data_dir=rig.cluster.folder)
    assert jsonl(out) == [wanted | {"embedding": vectors_for([text])[0]}]
