"""`POST /model`, `carpool ask`, the pipelines in examples/ci, and the pages that show them."""

import asyncio
import json
import os
import pty
import shutil
import sys
from pathlib import Path

import pytest
import yaml
from aiohttp import web

from carpool.schemas.events.public import MAX_BODY_BYTES
from carpool.workflows.simulator import answer_body, answer_for, error_for
from tests.gateway.conftest import ACME, KEYS
from tests.gateway.helpers import FLASH, ROOT, answer_with, code_in, hold, output_of
from tests.rigs.cluster import CARPOOL

pytestmark = pytest.mark.asyncio(loop_scope="module")

CI = ACME | {"x-carpool-workload": "ci"}


@pytest.fixture
def env(cluster):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    return {"CARPOOL_URL": cluster.url, "CARPOOL_API_KEY": KEYS["acme"], "PATH": path}


def answer_saying(sim, **message):
    def make(call):
        body = answer_body(call)
        body["choices"][0]["message"] |= message
        return web.json_response(body)

    answer_with(sim, make)


@pytest.mark.parametrize("model", ["fast", FLASH, "my-deployment"])
async def test_model_answers_with_the_text(cluster, sim, model):
    form = {"content-type": "application/x-www-form-urlencoded"}
    got = await cluster.post("/model", {"model": model, "prompt": "é <b>", "temp": 0}, ACME | form)

    assert got.body.decode() == answer_for("é <b>")
    assert got.headers["content-type"] == "text/plain; charset=utf-8"
    assert (await cluster.events(cluster.topics.requests))[-1]["timeout_s"] == 30


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"model": "fast"}, "prompt"),
        ({"model": "fast", "prompt": "a", "temperature": 0}, "temperature: unknown name"),
        ({"model": "fast", "prompt": "a", "temp": "hot"}, "temp"),
        ("model=fast&prompt=a", "JSON"),
    ],
)
async def test_model_names_what_is_wrong(cluster, body, cause):
    got = await cluster.post("/model", body, ACME)
    assert (got.status, cause in got.json["error"]["message"]) == (400, True)


async def test_a_refusal_is_not_an_empty_success(cluster, sim, prompt):
    answer_saying(sim, content=None, refusal="No.")
    assert (await cluster.post("/model", {"model": "fast", "prompt": prompt}, ACME)).status == 502


@pytest.mark.parametrize(
    "over_s", [0, pytest.param(600, marks=[pytest.mark.long, pytest.mark.timeout(900)])]
)
async def test_forty_jobs_make_one_call(cluster, sim, prompt, over_s):
    got = []
    for job in range(40):
        await asyncio.sleep(job and over_s / 39)
        got.append(await cluster.post("/model", {"model": "fast", "prompt": prompt}, CI, job))

    (call,) = sim.calls
    assert [each.body.decode() for each in got] == [call.text] * 40


async def test_ask_shares_a_call_whichever_way_it_goes(cluster, sim, env):
    asking, diff = ("ask", "-m", "fast", "--workload", "ci", "Review"), b"\xef\xbb\xbf+caf\xe9\n"
    by_url = await cluster.cli(*asking, "--url", f"{cluster.url}/v1/", stdin=diff, env=env)
    by_kafka = await cluster.cli(*asking, "--tenant", "acme", stdin=diff)

    (call,) = sim.calls
    assert call.prompt == "Review\n\n+caf\ufffd\n"
    assert by_url == by_kafka == (0, call.text + "\n", "")


async def test_ask_loads_little_to_reach_a_gateway(cluster, env):
    ran = await cluster.cli("ask", "-m", "fast", "a", env=env | {"PYTHONPROFILEIMPORTTIME": "1"})
    loaded = {line.rpartition("|")[2].strip() for line in ran.err.splitlines()}

    assert (ran.code, "typer" in loaded) == (0, True)
    assert not loaded & {"carpool.schemas", "aiohttp", "aiokafka", "httpx", "faust", "rich"}


@pytest.mark.parametrize(
    ("args", "stdin", "more", "cause"),
    [
        ([], b" \n", {}, "Give a prompt"),
        ([], "a".encode("utf-16"), {}, "UTF-16"),
        ([], b"a" * MAX_BODY_BYTES, {}, "32 MiB"),
        (["a"], b"", {"CARPOOL_API_KEY": ""}, "Set CARPOOL_API_KEY"),
        (["a"], b"", {"CARPOOL_URL": "gateway:8400"}, "http://"),
        (["a"], b"", {}, "HTTP 400: Too vague.\\x1b"),
        (["a", "--tenant", "acme"], b"", {"CARPOOL_URL": ""}, "HTTP 400: Too vague.\\x1b"),
    ],
    ids=["empty", "utf-16", "large", "no-key", "no-scheme", "provider", "provider-by-kafka"],
)
async def test_ask_fails_in_one_line(cluster, sim, env, args, stdin, more, cause):
    answer_with(sim, lambda call: error_for(call, 400, "Too vague.\x1b"))
    ran = await cluster.cli("ask", "-m", "fast", *args, stdin=stdin, env=env | more)

    assert (ran.code, ran.out, ran.err.count("\n")) == (1, "", 1)
    assert cause in ran.err


async def test_ask_gives_up_at_its_deadline(cluster, sim, env, prompt):
    hold(sim)
    ran = await cluster.cli("ask", "-m", "fast", "--timeout-s", "0.1", prompt, env=env)
    assert (ran.code, "deadline" in ran.err) == (1, True)


async def test_an_answer_cannot_drive_the_terminal(cluster, sim, env, prompt):
    answer_saying(sim, content="\x1b[2Jclean")
    screen, terminal = pty.openpty()
    with open(screen, "rb", 0) as shown, open(terminal, "wb", 0):
        command = *CARPOOL, "ask", "-m", "fast", prompt
        pipes = {"stdin": terminal, "stdout": terminal}
        process = await asyncio.create_subprocess_exec(*command, env=env, **pipes)
        assert await process.wait() == 0
        assert shown.read(100).strip() == b"\\x1b[2Jclean"


@pytest.mark.skipif(not all(map(shutil.which, ("curl", "git", "jq"))), reason="needs curl, git, jq")
async def test_the_pipelines_and_the_pages_commands(cluster, sim, env, tmp_path):
    async def run(script):
        return await output_of("bash", "-ec", script, cwd=tmp_path, env=env)

    gitlab, github = (
        yaml.safe_load((ROOT / f"examples/ci/{name}.yml").read_text())
        for name in ("gitlab-ci", "github-actions")
    )
    commit = "git add . && git -c user.name=t -c user.email=t@example.com commit -qm"
    await run(f"git init -q; echo old > f; {commit} 1; echo '\"$(new)\"' > f; {commit} 2")
    env |= gitlab["review"]["variables"] | {"GITHUB_STEP_SUMMARY": "summary.md"}
    env |= dict.fromkeys(("BASE", "CI_MERGE_REQUEST_DIFF_BASE_SHA"), "HEAD~")
    await run("\n".join(gitlab["review"]["script"]))
    await run(github["jobs"]["review"]["steps"][-1]["run"])

    (call,) = sim.calls
    assert '+"$(new)"' in call.prompt
    assert [(tmp_path / name).read_text() for name in ("review.md", "summary.md")] == [
        call.text
    ] * 2

    shown = [(await run(script)).strip() for script in code_in("ci", "sh")]
    assert shown == [call.text for call in sim.calls[1:]]
    (polling,) = code_in("gateway", "sh")
    assert json.loads(await run(polling))["status"] in ("pending", "completed")


async def test_the_gateway_pages_programs(cluster, sim):
    programs = "\n".join(code_in("gateway", "python")).replace("a-carpool-key", KEYS["acme"])
    shown = await output_of(
        sys.executable, "-c", programs.replace("http://127.0.0.1:8400", cluster.url)
    )

    assert shown.splitlines() == [call.text for call in sim.calls if "entropy" in call.prompt]
