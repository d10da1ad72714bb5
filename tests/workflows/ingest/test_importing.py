"""Running a file from a program, with no command line."""

import asyncio
import json
import threading

import pytest

from carpool.workflows.ingest import BatchJob, EmbedJob, run_job
from tests.workflows.ingest.rig import (
    EMBEDDINGS,
    corpus,
    expected,
    jsonl,
    on_the_shared_loop,
    texts,
    write_jsonl,
)

pytestmark = on_the_shared_loop


def run(rig, job, **callbacks):
    return run_job(job, settings=rig.cluster.settings, data_dir=rig.cluster.folder, **callbacks)


async def test_a_program_embeds_a_file_and_nothing_is_printed(rig, tmp_path, capsys):
    own, stages, failed_lines = texts(5), [], []
    source, out = corpus(tmp_path, [*own, ""])

    progress = await run(
        rig,
        EmbedJob(source, out, model="sim-embed"),
        on_progress=lambda now: stages.append(now.writing),
        on_failed_row=lambda row: failed_lines.append(row.line),
    )

    assert jsonl(out) == expected(own)
    assert (progress.summary.rows, progress.summary.sent, failed_lines) == (6, 5, [6])
    assert (stages[0], stages[-1]) == (False, True)
    # The cluster's worker is in this process, and logs its flights.
    printed = "".join(capsys.readouterr()).splitlines()
    assert [line for line in printed if "] flight " not in line] == []


async def test_cancelling_while_out_is_written_leaves_no_file_and_can_be_resumed(rig, tmp_path):
    own, writing, go_on = texts(3), threading.Event(), threading.Event()
    source, out = corpus(tmp_path, ["", *own])

    def pause(row):
        writing.set()
        go_on.wait(30)

    task = asyncio.create_task(
        run(rig, EmbedJob(source, out, model="sim-embed"), on_failed_row=pause)
    )
    assert await asyncio.to_thread(writing.wait, 30)
    task.cancel()
    await asyncio.sleep(0.05)
    go_on.set()
    with pytest.raises(asyncio.CancelledError):
        await task

    assert {path.name for path in tmp_path.iterdir()} == {source.name, f"{out.name}.work"}
    progress = await run(rig, EmbedJob(source, out, model="sim-embed"))
    assert (progress.summary.resumed, rig.billed) == (3, 3)


async def test_a_batch_row_fails_rather_than_mix_vectors_of_two_widths(rig, tmp_path):
    own = texts(2)
    await rig.embed(own[:1])
    rig.provider.dimensions = 4
    row = {"custom_id": "a", "url": EMBEDDINGS, "body": {"model": "sim-embed", "input": own}}
    source, out = write_jsonl(tmp_path / "in.jsonl", [row]), tmp_path / "out.jsonl"

    progress = await run(rig, BatchJob(source, out))

    result = json.loads(out.read_text())
    assert (progress.summary.failed, result["response"]) == (1, None)
    assert "differ in width" in result["error"]["message"]
