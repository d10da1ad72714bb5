"""What the official SDKs call besides generation reaches the provider as it was sent."""

import asyncio
import io
import json
import random
from base64 import b64decode

import openai
import pytest
from aiohttp import web
from yarl import URL

from carpool.schemas.events.public import MAX_BODY_BYTES
from carpool.workflows.simulator import (
    answer_for,
    drop_connection,
    error_for,
    form_of,
    send_frames,
    speech_for,
)
from tests.gateway.conftest import ACME
from tests.gateway.helpers import (
    FLASH,
    answer_with,
    anthropic_sdk,
    closed_with,
    gemini_sdk,
    openai_sdk,
)
from tests.gateway.passing.conftest import KEYS
from tests.rigs.cluster import CHAT, chat, eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")

SOUND = ("sound.wav", bytes(range(256)) * 4)
SPEECH = {"model": "sim-voice", "voice": "alloy"}


def batch_file(*bodies):
    lines = [{"custom_id": str(n), "url": CHAT, "body": body} for n, body in enumerate(bodies)]
    return "batch.jsonl", "\n".join(map(json.dumps, lines)).encode()


async def start_batch(sdk, file):
    return await sdk.batches.create(input_file_id=file.id, endpoint=CHAT, completion_window="24h")


@pytest.mark.parametrize("length", [1, 3001])  # In one record, and in parts.
@pytest.mark.parametrize("options", [{}, {"stream_format": "sse"}])
async def test_sound_comes_back_byte_for_byte_and_is_never_shared(cluster, sim, length, options):
    text, create = "a" * length, openai_sdk(cluster).audio.speech.create
    answers = await asyncio.gather(*(create(input=text, **SPEECH, **options) for _ in "ab"))

    assert [each.content == speech_for(text) for each in answers] == [True, True]
    assert answers[0].response.headers["content-type"] == "audio/mpeg"
    assert answers[0].response.headers["x-carpool-unshared"] == "passes-through"
    assert len(sim.calls) == 2


async def test_a_form_reaches_the_provider_as_it_was_sent(cluster, sim):
    sdk = openai_sdk(cluster)
    sent = await sdk.audio.transcriptions.with_raw_response.create(file=SOUND, model="sim-whisper")
    text = await sdk.audio.translations.create(file=SOUND, model="ears", response_format="text")
    edit = await sdk.images.edit(image=[SOUND, SOUND], prompt="Bluer")

    assert sent.parse().text == text == "1024 bytes for sim-whisper"
    assert sim.calls[0].headers["content-type"] == sent.http_request.headers["content-type"]
    assert sim.calls[0].raw == b"".join(sent.http_request.stream)
    assert form_of(sim.calls[1])["file"] == SOUND[1]
    assert edit.data[0].revised_prompt == answer_for("Bluer")


async def test_azure_names_the_deployment_in_the_path_and_its_own_version(cluster, sim):
    sdk = openai.AsyncAzureOpenAI(
        azure_endpoint=cluster.url,
        azure_deployment="my-ears",
        api_key=KEYS["acme"],
        api_version="1",
    )
    heard = await closed_with(cluster, sdk).audio.transcriptions.create(file=SOUND, model="other")

    assert heard.text == "1024 bytes for my-ears"
    assert sim.calls[0].path == "/openai/deployments/my-ears/audio/transcriptions"
    assert list(sim.calls[0].query.items()) == [("api-version", "2024-10-21")]


async def test_events_are_passed_on_as_they_come(cluster, sim):
    async def hook(call, request):
        first = b'data: {"type": "transcript.text.delta", "delta": "Hel"}\n\n'
        response = await send_frames(call, request, [first])
        await sim.release.wait()
        await response.write(b'data: {"type": "transcript.text.done", "text": "Hello"}\n\n')
        return response

    sim.hook = hook
    create = openai_sdk(cluster).audio.transcriptions.create
    events = await create(file=SOUND, model="sim-whisper", stream=True)

    assert (await anext(events)).delta == "Hel"
    sim.release.set()
    assert [event.text async for event in events] == ["Hello"]


async def test_a_file_near_the_limit_goes_up_and_comes_down(cluster):
    sdk, content = openai_sdk(cluster), random.Random(0).randbytes(MAX_BODY_BYTES - 1000)
    file = await sdk.files.create(file=("large.bin", content), purpose="user_data")
    got = await openai_sdk(cluster, gateway=1).files.content(file.id)

    assert (got.content == content, file.bytes) == (True, len(content))
    assert got.response.headers["content-disposition"] == f'attachment; filename="{file.id}"'
    with pytest.raises(openai.APIStatusError, match="over 32 MiB"):
        await sdk.files.create(file=("larger.bin", content + bytes(1000)), purpose="user_data")


async def test_responses_conversations_and_batches(cluster, sim):
    sdk = openai_sdk(cluster)
    talk = await sdk.conversations.create()
    made = await sdk.responses.create(
        model="sim-chat", input="Hi", background=True, conversation=talk.id
    )
    got = await sdk.responses.retrieve(made.id, include=["message.output_text.logprobs"])
    assert got == made
    assert sim.calls[-1].query.getall("include[]") == ["message.output_text.logprobs"]
    events = await sdk.responses.retrieve(made.id, stream=True)
    assert [event.response.id async for event in events] == [made.id]
    assert (await sdk.responses.cancel(made.id)).status == "cancelled"
    assert (await sdk.conversations.update(talk.id, metadata={"a": "b"})).metadata == {"a": "b"}
    await sdk.responses.delete(made.id)
    with pytest.raises(openai.NotFoundError):
        await sdk.responses.retrieve(made.id)

    file = await sdk.files.create(file=batch_file(chat("a"), chat("b")), purpose="batch")
    done = await sdk.batches.retrieve((await start_batch(sdk, file)).id)
    assert len((await sdk.files.content(done.output_file_id)).text.splitlines()) == 2


async def test_anthropics_files_and_batches(cluster, sim):
    sdk = anthropic_sdk(cluster)
    file = await sdk.files.upload(file=SOUND)
    assert await (await sdk.files.download(file.id)).read() == SOUND[1]
    assert {call.dialect for call in sim.calls} == {"anthropic"}

    params = {"model": "claude-sonnet-5", "max_tokens": 9, "messages": []}
    batch = await sdk.messages.batches.create(requests=[{"custom_id": "a", "params": params}])
    results = await sdk.messages.batches.results(batch.id)
    assert [each.custom_id async for each in results] == ["a"]
    assert not any(KEYS["acme"] in str(call.headers) for call in sim.calls)


async def test_geminis_files_go_up_in_chunks_by_a_link_that_holds_no_key(cluster, sim):
    sdk, content = gemini_sdk(cluster), random.Random(1).randbytes(9 * 2**20)
    file = await sdk.files.upload(file=io.BytesIO(content), config={"mime_type": "video/mp4"})

    assert [call.headers["x-goog-upload-command"] for call in sim.calls] == [
        *("start", "upload", "upload, finalize")
    ]
    assert {call.headers["via"].split("-")[0] for call in sim.calls} == {"1.1 carpool"}
    assert (await sdk.files.download(file=file) == content) is True
    answer = await sdk.models.generate_content(model=FLASH, contents=[file, "What is it?"])
    assert answer.text.startswith(answer_for("What is it?"))
    await sdk.files.delete(name=file.name)


async def test_an_uploads_link_opens_nothing_else(cluster, sim):
    start = {"x-goog-upload-command": "start", "content-type": "application/json"}
    path = f"/upload/v1beta/files?key={KEYS['acme']}"
    link = (await cluster.post(path, {}, start)).headers["x-goog-upload-url"]
    link, finish = link.removeprefix(cluster.url), {"x-goog-upload-command": "upload, finalize"}
    query = link.partition("?")[2]

    assert not any(key in link + str(sim.calls[0].query) for key in KEYS.values())
    assert (await cluster.post(f"{CHAT}?{query}", chat("a"))).status == 401
    assert (await cluster.post(link.replace("id=", "id=0"), b"a", finish)).status == 401
    unsigned = link.partition("&carpool")[0]
    assert (await cluster.post(f"{unsigned}&key={KEYS['bolt']}", b"a", finish)).status == 403
    assert (await cluster.post(link, b"a", finish, gateway=1)).json["file"]["sizeBytes"] == "1"


async def test_geminis_caches_batches_and_interactions(cluster, sim):
    sdk = gemini_sdk(cluster)
    cache = await sdk.caches.create(model="flash", config={"contents": ["A long text"]})
    assert cache.model == f"models/{FLASH}"
    await sdk.caches.update(name=cache.name, config={"ttl": "60s"})
    await sdk.models.generate_content(
        model=FLASH, contents="And?", config={"cached_content": cache.name}
    )
    await sdk.caches.delete(name=cache.name)
    assert [call.method for call in sim.calls] == ["POST", "PATCH", "POST", "DELETE"]

    batch = await sdk.batches.create(model=FLASH, src=[{"contents": "Hi"}])
    assert (await sdk.batches.get(name=batch.name)).name == batch.name

    events = await sdk.interactions.create(model=FLASH, input="Hi", stream=True)
    first, _ = [event.interaction.id async for event in events]
    second = await sdk.interactions.create(model=FLASH, input="So?", previous_interaction_id=first)
    assert (await sdk.interactions.get(second.id)).status == "completed"


@pytest.mark.parametrize("trouble", ["500", "dropped"])
@pytest.mark.parametrize("method", ["POST", "DELETE", "GET"])
async def test_a_call_that_may_have_run_is_not_sent_again(cluster, sim, method, trouble):
    async def hook(call, request):
        return error_for(call, 500) if trouble == "500" else drop_connection(request)

    talk = (await cluster.post("/v1/conversations", {}, ACME)).json["id"]
    sim.hook, body = hook, {} if method == "POST" else None
    got = await cluster.post(f"/v1/conversations/{talk}", body, ACME, method=method)

    assert got.status >= 500
    assert len(sim.calls) == 2
    # An SDK may repeat a read by its own rules.
    assert got.headers.get("x-should-retry") == (None if method == "GET" else "false")


async def test_a_throttled_call_waits_and_goes_again(cluster, sim):
    answer_with(
        sim, lambda call: error_for(call, 429, retry_after_s=0.1) if call.number < 2 else None
    )
    sound = await openai_sdk(cluster, max_retries=0).audio.speech.create(input="a", **SPEECH)

    assert (sound.content, len(sim.calls)) == (speech_for("a"), 2)


async def test_a_form_that_is_sent_again_with_its_key_is_one_call(cluster, sim, prompt):
    create = openai_sdk(cluster, default_headers={"idempotency-key": prompt}).files.create
    files = [await create(file=SOUND, purpose="user_data") for _ in "ab"]

    assert (files[0].id, len(sim.calls)) == (files[1].id, 1)


async def test_calls_are_audited_and_priced_where_they_can_be(cluster, sim):
    sdk = openai_sdk(cluster, key=KEYS["thrifty"])
    await sdk.audio.transcriptions.create(file=SOUND, model="sim-whisper")
    file = await sdk.files.create(file=batch_file(chat("a")), purpose="batch")
    await sdk.responses.input_tokens.count(model="sim-chat", input="Counting is free")
    with pytest.raises(openai.PermissionDeniedError, match="'batch' has no entry"):
        await start_batch(sdk, file)

    async def audited():
        records = await cluster.events(cluster.topics.audit)
        own = {each["url"]: each.get("usd", 0) for each in records if each["tenant"] == "thrifty"}
        return len(own) == 4 and own

    assert await eventually(audited) == {
        "/v1/audio/transcriptions": pytest.approx(0.12),
        **dict.fromkeys(("/v1/files", "/v1/batches", "/v1/responses/input_tokens"), 0),
    }


async def test_a_tenant_keeps_to_its_models_in_forms_and_batches(cluster, sim):
    sdk = openai_sdk(cluster, key=KEYS["narrow"])
    for refused in (
        sdk.audio.transcriptions.create(file=SOUND, model="sim-whisper"),
        sdk.images.edit(image=SOUND, prompt="With the provider's usual model"),
        sdk.files.create(file=batch_file(chat("a"), chat("a", model="dear")), purpose="batch"),
        sdk.uploads.create(bytes=1, filename="a", mime_type="text/jsonl", purpose="batch"),
    ):
        with pytest.raises(openai.PermissionDeniedError):
            await refused
    assert not sim.calls


async def test_a_redirect_to_another_address_is_not_followed(cluster, sim):
    elsewhere = f"{sim.url.replace('127.0.0.1', 'localhost')}/v1/files"
    file = await openai_sdk(cluster).files.create(file=SOUND, purpose="user_data")
    answer_with(sim, lambda call: web.Response(status=302, headers={"location": elsewhere}))

    assert (await cluster.get(f"/v1/files/{file.id}/content", ACME)).status == 502
    assert len(sim.calls) == 2


async def test_no_spelling_of_a_path_gets_past_the_allow_list(cluster, sim):
    own = (await openai_sdk(cluster).files.create(file=SOUND, purpose="user_data")).id
    sim.reset()
    paths = [
        *("/v1/organization/admin_api_keys", "/v1/organizations/api_keys", "/v1/fine_tuning/jobs"),
        *("/v1/files/../organization/users", f"/v1/files/{own}/../../organization/users"),
        *("/v1/files/%2e%2e/organization", "/v1/files/..%2forganization", "/v1/files/.."),
        *(f"/v1/files/{own}%2Fcontent", f"/v1/files/{own}%252F..", f"/v1/files/{own}%5C.."),
        *(f"/v1/FILES/{own}", f"/v1//files/{own}", f"/v1/files/{own}/", f"/v1/files/{own};a"),
        *(f"/v1/files/{own}%3Fa=b", f"/v1/files/{own}%23", f"/v1/files/{own}%0A"),
        *("/openai/v1/../organization/users", "/v1/realtime", "/v1beta/tunedModels"),
    ]
    for path in paths:
        async with cluster.http.get(URL(cluster.url + path, encoded=True), headers=ACME) as got:
            assert got.status == 404, path
    event = {"caller": "paths", "tenant": "narrow", "method": "GET"}
    await cluster.produce(*(event | {"id": path, "url": path} for path in paths))

    async def refusals():
        replies = await cluster.replies(tenant="narrow")
        statuses = [each["http_status"] for each in replies if each["caller"] == "paths"]
        return len(statuses) == len(paths) and set(statuses)

    assert await eventually(refusals) == {404}
    assert (await cluster.post("/v1/models/sim-chat", None, ACME, method="DELETE")).status == 404
    assert (await cluster.post("/v1/conversations?$httpMethod=GET", {}, ACME)).status == 400
    assert not sim.calls


async def test_a_recording_keeps_an_answer_that_is_not_text(cluster, sim, tmp_path):
    sound = await openai_sdk(cluster).audio.speech.create(input="Recorded", **SPEECH)
    id = sound.response.headers["x-request-id"]

    async def is_audited():
        return id in str(await cluster.events(cluster.topics.audit))

    await eventually(is_audited)
    exported = await cluster.cli("replay", "--id", id, "--export", tmp_path / "sound.jsonl")
    assert exported.code == 0, exported.err
    shown = await cluster.cli("replay", "--from", tmp_path / "sound.jsonl", "--json")

    (line,) = map(json.loads, shown.out.splitlines())
    assert (line["encoding"], b64decode(line["body"])) == ("base64", speech_for("Recorded"))
