"""`carpool batch`, run as its users run it."""

import base64
import json
import signal

from aiohttp import web

from carpool.workflows.simulator import answer_body, answer_for, error_for, vector_for
from tests.rigs.cluster import CHAT, chat, said
from tests.workflows.ingest.rig import (
    EMBEDDINGS,
    gemini,
    jsonl,
    on_the_shared_loop,
    texts,
    vectors_for,
    write_jsonl,
)

pytestmark = on_the_shared_loop


def line(custom_id, body, url=CHAT):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}


def bodies(out):
    return {row["custom_id"]: row["response"]["body"] for row in jsonl(out)}


async def test_each_line_gets_its_own_answer_and_only_equivalent_ones_share(rig, tmp_path):
    same, sampled, large, a, b, c = texts(6)
    embed = {"model": "sim-embed", "input": [a, b]}
    lines = [
        *(line(f"same-{n}", chat(same)) for n in range(3)),
        *(line(f"sampled-{n}", chat(sampled, temperature=1)) for n in range(3)),
        line("large", chat(large)),
        line("float", embed, EMBEDDINGS),
        line("base64", embed | {"input": [b, c], "encoding_format": "base64"}, EMBEDDINGS),
        line("gemini", *gemini([a])[::-1]),
    ]

    async def hook(call, request):
        if call.prompt == large:
            call.text = "é" * 2**20
            return web.json_response(answer_body(call))

    rig.provider.hook = hook
    source, out = write_jsonl(tmp_path / "in.jsonl", lines), tmp_path / "out.jsonl"
    ran = await rig.cluster.cli("batch", source, "--out", out, "--json")
    assert ran.code == 0, ran.err
    assert [row["custom_id"] for row in jsonl(out)] == [each["custom_id"] for each in lines]
    assert {(row["response"]["status_code"], row["error"]) for row in jsonl(out)} == {(200, None)}
    got = bodies(out)
    assert {said(got[f"same-{n}"]) for n in range(3)} == {answer_for(same)}
    assert len({said(got[f"sampled-{n}"]) for n in range(3)}) == 3
    assert said(got["large"]) == "é" * 2**20
    assert [row["embedding"] for row in got["float"]["data"]] == vectors_for([a, b])
    packed = [base64.b64decode(row["embedding"]) for row in got["base64"]["data"]]
    assert packed == [vector_for(b, 8), vector_for(c, 8)]
    assert [row["values"] for row in got["gemini"]["embeddings"]] == vectors_for([a])
    prompts = [call.prompt for call in rig.provider.calls if call.prompt]
    assert (sorted(prompts), rig.billed) == ([same, *[sampled] * 3, large], 4)
    assert json.loads(ran.out)["calls"] == rig.provider.stats.calls


async def test_bad_lines_fail_alone_and_keep_their_place(rig, tmp_path):
    good, refused = texts(2)
    lines = [
        line("refused", chat(refused)),
        line("good", chat(good)),
        line("good", chat(refused)),
        {"url": CHAT, "body": chat(good)},
        line("streams", chat(good, stream=True)),
        line("elsewhere", {}, "/v1/files"),
        line("gets", chat(good)) | {"method": "GET"},
        line("unrouted", chat(good, model="unrouted")),
        {"custom_id": "bare"},
        ["not", "an", "object"],
    ]

    async def hook(call, request):
        return error_for(call, 400, "No.\x1b[2J") if call.prompt == refused else None

    rig.provider.hook = hook
    source, out = write_jsonl(tmp_path / "in.jsonl", lines), tmp_path / "out.jsonl"
    ran = await rig.cluster.cli("batch", source, "--out", out)
    assert ran.code == 1 and "\x1b" not in ran.err
    first, second, *rest = jsonl(out)
    assert first["response"]["status_code"] == 400
    assert first["response"]["body"]["error"]["message"].startswith("No.")
    assert said(second["response"]["body"]) == answer_for(good)
    assert [(row["response"], row["error"]["line"]) for row in rest] == [
        (None, number) for number in range(3, 11)
    ]
    assert [n for n in range(1, 11) if f"line {n}: " not in ran.err] == [2]
    assert rig.provider.stats.calls == 2


async def test_sampled_requests_are_not_paid_for_again_after_a_kill(rig, tmp_path):
    own = texts(40)
    lines = [line(text, chat(text, temperature=1)) for text in own]
    source, out = write_jsonl(tmp_path / "in.jsonl", lines), tmp_path / "out.jsonl"
    args = "batch", source, "--out", out, "--in-flight", 8
    await rig.interrupt(args, signal.SIGKILL, after_calls=12)
    assert not out.exists()

    (changed,) = texts(1)
    write_jsonl(source, [line(own[0], chat(changed, temperature=1)), *lines[1:]])
    assert (await rig.cluster.cli(*args)).code == 0
    answers = [said(body).partition(" #")[0] for body in bodies(out).values()]
    assert answers == [answer_for(text) for text in (changed, *own[1:])]
    assert rig.provider.stats.calls == 41
