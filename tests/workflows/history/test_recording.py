import asyncio
import json
import re
import stat
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp
import openai
import pytest
import pytest_asyncio

from carpool.workflows.simulator import answer_for, floats_for
from tests.rigs.cluster import CHAT
from tests.rigs.commands import invoke, running
from tests.workflows.history.mixed import EMBED, SECRET_WORD, SECRETS, ask, embed, key_of, lines

pytestmark = pytest.mark.asyncio(loop_scope="package")

# Carpool's own errors are no answers to a prompt, and jobs have a test of their own.
NOT_SERVED = {"expired", "invalid", "invalid gemini", "always violates", "job", "pending", "polled"}


@pytest_asyncio.fixture(scope="module", loop_scope="package")
async def recording(run):
    ran = await run.cluster.cli("replay", "--export", path := run.folder / "all.jsonl")
    assert ran.code == 0, ran.err
    return path


@asynccontextmanager
async def served(recording, *flags, settings="", env=()):
    """With no Kafka, route or data folder in its settings."""
    config, data = recording.with_name("ci.toml"), recording.with_name("no-data")
    config.write_text(settings)
    flags += "--port", 0, "--config", config, "--data-dir", data
    async with running("replay", "--serve", recording, *flags, env=dict(env)) as command:
        url = (await command.says(r"ready at (\S+)"))[1]
        async with aiohttp.ClientSession(url) as http:

            async def post(path, body, headers=None, method="POST"):
                async with http.request(method, path, json=body, headers=headers) as response:
                    return response.status, await response.read()

            yield command, post, url
    assert not data.exists()


def edited(recording, name, change):
    (path := recording.with_name(name)).write_text(change(recording.read_text()))
    return path


async def test_a_recording_replays_as_the_topics_do_and_matches_the_audit(run, recording):
    live, recorded, checked = await asyncio.gather(
        run.cluster.cli("replay", "--json"),
        run.cluster.cli("replay", "--json", "--from", recording),
        run.cluster.cli("replay", "--check", recording),
    )

    assert lines(recorded) == lines(live) != []
    assert checked.code == 0, checked.err
    assert stat.S_IMODE(recording.stat().st_mode) == 0o600
    assert not [secret for secret in SECRETS.values() if secret in recording.read_text()]


async def test_the_check_finds_an_edited_prompt_and_an_answer_edited_with_its_hash(run, recording):
    answers = [line for line in map(json.loads, recording.open()) if line.get("kind") == "answer"]
    old, new = [each for each in answers if "sampled" in each.get("text", "")][:2]

    def change(text):
        text = text.replace(json.dumps(old["text"]), json.dumps(new["text"]))
        return text.replace(old["sha256"], new["sha256"]).replace('traced\\"}]', 'other\\"}]')

    ran = await run.cluster.cli("replay", "--check", edited(recording, "forged.jsonl", change))

    *problems, _ = ran.err.splitlines()
    assert ran.code == 1 and len(problems) == 2
    assert problems[0].startswith(run.got["sampled 0"].id) and "answer differs" in problems[0]
    assert problems[1].startswith(run.got["traced"].id) and "another fingerprint" in problems[1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: "", "is not a recording"),
        (lambda text: "id,prompt\n", "is not a recording"),
        (lambda text: text.replace('"v":1', '"v":2', 1), "format version 2"),
        (lambda text: text.replace('"partitions":4', '"partitions":[]'), "line 1: its policy"),
        (lambda text: text[:-5], "is damaged at line"),
        (lambda text: text[: text.index('{"kind":"end"')], "cut short"),
        (lambda text: text + text, "more after the last line"),
        (lambda text: text.replace("] xyzzy sampled", "] edited"), "does not match its hash"),
        (lambda text: text.replace('"url":"/v1/embeddings"', '"url":"/v2"'), "is damaged at line"),
        (lambda text: text.replace("\n", "\n" + "[" * 100_000, 1), "is damaged at line 2"),
    ],
)
async def test_a_damaged_recording_is_refused_with_the_cause(recording, change, message):
    ran = invoke("replay", "--from", edited(recording, "damaged.jsonl", change))

    assert (ran.code, ran.out) == (1, "")
    assert message in ran.err and len(ran.err.splitlines()) == 1


async def test_a_recording_survives_a_checkout_on_windows(run, recording):
    path = edited(recording, "crlf.jsonl", lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n"))

    ran = invoke("replay", "--from", path, "--id", run.got["keyed"].id, "--raw")

    assert (ran.code, ran.out.encode()) == (0, run.got["keyed"].body)


async def test_serving_gives_the_same_requests_the_same_bytes(run, recording):
    async with served(recording, "--tenant", "acme") as (command, post, url):
        for name, got in run.got.items():
            if got.request and name not in {"other tenant", *NOT_SERVED}:
                assert (name, *await post(*got.request)) == (name, got.status, got.body)

        _, accepted = await post(*run.got["job"].request)
        assert await post(json.loads(accepted)["url"], None, method="GET") == run.got["polled"][1:3]
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="any") as sdk:
            regrouped = await sdk.embeddings.create(**embed("c", "a"))
            plain = await sdk.chat.completions.create(**ask("plain"))
        ran = await command.interrupt()

    vectors = [floats_for(f"{SECRET_WORD} {name}", 8) for name in "ca"]
    assert [each.embedding for each in regrouped.data] == vectors
    assert plain.choices[0].message.content == answer_for(f"{SECRET_WORD} plain")
    assert (ran.code, ran.err) == (0, "Misses: 0.\n")


async def test_a_miss_is_an_error_and_tenants_keep_their_own_answers(run, recording):
    tenants = "".join(
        f'tenants.{t}.api_key_env = "TEST_{t.upper()}_KEY"\n' for t in ("acme", "globex")
    )
    acme, globex = key_of("acme"), key_of("globex")

    async with served(recording, settings=tenants, env=SECRETS) as (command, post, _):
        assert await post(CHAT, ask("held"), acme) == (200, run.got["repeat"].body)
        assert await post(CHAT, ask("held"), globex) == (200, run.got["other tenant"].body)
        assert (await post(CHAT, ask("held")))[0] == 401
        draws = [await post(CHAT, ask("sampled", temperature=1), acme) for _ in range(4)]
        misses = [
            draws.pop(),
            await post(CHAT, ask("never asked"), acme),
            await post(CHAT, ask("held", max_tokens=5), acme),
            await post(CHAT, ask("held", stream=True), acme),
            await post(CHAT, ask("traced"), globex),
            await post(EMBED, embed("a", "never asked"), acme),
        ]
        ran = await command.interrupt()

    assert draws == [(200, run.got[f"sampled {n}"].body) for n in range(3)]
    assert all(status == 404 and b"record" in body for status, body in misses)
    assert re.search(rb"nearest recorded .*: max_tokens was absent, and is now 5\"", misses[2][1])
    # Only another tenant asked that, so the nearest is one of this tenant's own.
    assert re.search(rb"content was .*held.*, and is now .*traced", misses[4][1])
    assert ran.code == 1 and ran.err.count("Miss: ") == 6 and "Misses: 6." in ran.err


async def test_without_keys_only_one_tenant_may_be_served(recording):
    config = edited(recording, "empty.toml", lambda _: "")

    async with running("replay", "--serve", recording, "--port", 0, "--config", config) as command:
        ran = await command.ended()

    assert ran.code == 1 and "--tenant: acme, globex" in ran.err


@pytest.mark.long
async def test_the_commands_in_the_manual_work(run):
    docs = Path(__file__).parents[3] / "docs"
    manual = (docs / "audit.md").read_text() + (docs / "replay.md").read_text()
    commands = re.findall(r"^carpool (.+)", manual.replace("REQUEST_ID", "plain"), re.MULTILINE)

    # These two have their own tests, since one needs a provider and the other never ends.
    for command in [each for each in commands if not re.search("--send|--serve", each)]:
        ran = await run.cluster.cli(*command.split())
        assert ran.code == 0 and (ran.out or "run.jsonl" in command), (command, ran.err)
    assert len(commands) == 10
