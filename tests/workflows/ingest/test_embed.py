"""`carpool embed`, run as its users run it."""

import json
import signal

import pyarrow
import pyarrow.parquet
import pytest

from carpool.workflows.simulator import floats_for, openai_error
from tests.workflows.ingest.rig import (
    command,
    corpus,
    expected,
    jsonl,
    on_the_shared_loop,
    refusing,
    texts,
    vectors_for,
)

pytestmark = on_the_shared_loop


async def test_each_distinct_text_is_paid_for_once_and_rows_keep_their_order(rig, tmp_path):
    own = texts(300)
    await rig.embed(own[:50])
    rig.provider.reset()
    source, out = corpus(tmp_path, own + own[::-1])
    ran = await rig.cluster.cli(*command(source, out, "--in-flight", 100, "--json"))
    assert ran.code == 0, ran.err
    assert jsonl(out) == expected(own + own[::-1])
    assert sorted(rig.sent) == sorted(own[50:])
    summary, stats = json.loads(ran.out), rig.provider.stats
    counts = {"rows": 600, "distinct": 300, "cached": 50, "sent": 250, "failed": 0}
    assert summary.items() >= (counts | {"calls": stats.calls}).items()
    assert summary["tokens_saved"] > summary["tokens"] == stats.prompt_tokens
    assert sorted(tmp_path.iterdir()) == [source, out]


async def test_parquet_to_parquet_through_gemini(rig, tmp_path):
    own, source, out = texts(150), tmp_path / "in.parquet", tmp_path / "out.parquet"
    pyarrow.parquet.write_table(pyarrow.table({"key": range(150), "body": own}), source)
    options = "--text-column body --id-column key --dimensions 4 --task-type RETRIEVAL_DOCUMENT"
    ran = await rig.cluster.cli(*command(source, out, *options.split(), model="gemini-e"))
    assert ran.code == 0, ran.err
    table = pyarrow.parquet.read_table(out)
    assert table.schema.types == [pyarrow.int64(), pyarrow.list_(pyarrow.float32(), 4)]
    assert table.to_pydict() == {
        "id": list(range(150)),
        "embedding": [floats_for(text, 4, "RETRIEVAL_DOCUMENT") for text in own],
    }
    assert "embedding_ttl_s" not in ran.out


async def test_bad_rows_are_reported_by_line_and_only_they_are_sent_again(rig, tmp_path):
    own = texts(6)
    source, out = corpus(tmp_path, [*own[:3], "", *own[4:]])
    source.write_text(source.read_text() + "{broken\n")
    rig.provider.hook = refusing([own[1]])
    ran = await rig.cluster.cli(*command(source, out, model="sim-short"))
    assert ran.code == 1
    assert "line 2: The route main answered HTTP 400: This input is too long." in ran.err
    assert "line 4: The text is empty" in ran.err and "line 7: Not a JSON object" in ran.err
    assert jsonl(out) == [expected(own)[n] for n in (0, 2, 4, 5)]
    listed = jsonl(tmp_path / "vectors.jsonl.errors")
    assert [(each["line"], each["id"]) for each in listed] == [
        (2, "doc-1"),
        (4, "doc-3"),
        (7, None),
    ]

    rig.provider.hook = None
    corpus(tmp_path, own)
    ran = await rig.cluster.cli(*command(source, out, "--json", model="sim-short"))
    assert (ran.code, json.loads(ran.out)["resumed"], rig.billed) == (0, 4, 6)
    assert jsonl(out) == expected(own)
    assert sorted(tmp_path.iterdir()) == [source, out]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT], ids=["kill", "ctrl-c"])
async def test_a_resume_pays_for_nothing_twice_and_notices_changed_rows(rig, tmp_path, number):
    # This route has no cache, so only the command's own memory can save a call.
    source, out = corpus(tmp_path, own := texts(200))
    args = command(source, out, "--in-flight", 40, model="uncached-a")
    code, said = await rig.interrupt(args, number, after_calls=2)
    assert code != 0 and not out.exists()
    assert ("again to resume" in said) == (number == signal.SIGINT)
    assert 0 < rig.billed < 200

    own = [*texts(1), *own[:0:-1]]
    corpus(tmp_path, own)
    assert (await rig.cluster.cli(*args)).code == 0
    assert jsonl(out) == expected(own)
    assert rig.billed == len(set(rig.sent)) == 201


async def test_a_resume_with_another_model_reuses_nothing(rig, tmp_path):
    source, out = corpus(tmp_path, own := texts(50))
    out.write_text("an earlier result\n")

    async def second_run():
        ran = await rig.cluster.cli(*command(source, out))
        assert ran.code == 1 and "Another run is using" in ran.err

    await rig.interrupt(command(source, out, "--in-flight", 10), signal.SIGKILL, 2, second_run)
    assert out.read_text() == "an earlier result\n"
    rig.provider.reset()
    assert (await rig.cluster.cli(*command(source, out, model="sim-other"))).code == 0
    assert sorted(rig.sent) == sorted(own)


async def test_a_model_replaced_between_two_runs_is_never_mixed_in(rig, tmp_path):
    source, out = corpus(tmp_path, [*(own := texts(3))[:2], ""])
    args = command(source, out, model="sim-replaced")
    assert (await rig.cluster.cli(*args)).code == 1
    before, rig.provider.dimensions = out.read_text(), 16
    corpus(tmp_path, own)
    ran = await rig.cluster.cli(*args)
    assert ran.code == 1 and "carpool purge --model sim-replaced" in ran.err
    assert out.read_text() == before
    await rig.purge("--model", "sim-replaced")
    assert (await rig.cluster.cli(*args)).code == 0
    assert [row["embedding"] for row in jsonl(out)] == vectors_for(own, 16)


@pytest.mark.parametrize(
    ("model", "status", "said"),
    [
        ("sim-key", 401, "check its key"),
        ("sim-gone", 404, "No such model"),
        ("unrouted", 200, "route serves the model 'unrouted'"),
        ("down-a", 200, "cannot be reached"),
    ],
)
async def test_what_would_fail_every_row_stops_the_run(rig, tmp_path, model, status, said):
    async def hook(call, request):
        return openai_error(status, "No such model")

    rig.provider.hook = hook
    source, out = corpus(tmp_path, texts(500))
    ran = await rig.cluster.cli(*command(source, out, "--in-flight", 10, model=model))
    assert ran.code == 1 and said in ran.err and "Traceback" not in ran.err
    assert not out.exists() and len(rig.sent) <= 20


@pytest.mark.parametrize(
    ("out", "said"),
    [
        ("texts.jsonl", "would write over"),
        ("vectors.csv", "must end in .jsonl or .parquet"),
        ("nowhere/vectors.jsonl", "does not exist"),
    ],
)
async def test_a_wrong_output_is_refused_before_any_call(rig, tmp_path, out, said):
    source, _ = corpus(tmp_path, texts(1))
    ran = await rig.cluster.cli(*command(source, tmp_path / out))
    assert ran.code == 1 and said in ran.err
    assert list(tmp_path.iterdir()) == [source] and not rig.sent


async def test_an_upstream_that_the_running_carpool_would_ignore_is_refused(rig, tmp_path):
    source, out = corpus(tmp_path, texts(1))
    ran = await rig.cluster.cli(*command(source, out, "--upstream", f"{rig.provider.url}/other"))
    assert ran.code == 1 and "has other routes" in ran.err
    assert list(tmp_path.iterdir()) == [source] and not rig.sent
