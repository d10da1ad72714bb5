"""An SDK's call reaches the provider just as it would directly, and only for what is its own."""

import io
import itertools
import json
from base64 import b64decode

import openai
import pytest
from aiohttp import web
from google import genai

from carpool.client import InvalidRequest
from carpool.workflows.simulator import form_of, speech_for
from tests.gateway.helpers import FLASH, answer_with, closed_with, gemini_sdk, openai_sdk
from tests.gateway.passing.conftest import KEYS
from tests.gateway.passing.test_owners import form
from tests.gateway.passing.test_passing import SOUND, SPEECH

pytestmark = pytest.mark.asyncio(loop_scope="module")

JSON_PROMPT = json.dumps({"style": "ink", "ID": 7, "video": {"id": "of a cat"}})
STORE = "fileSearchStores/store-1"
CLIP = "https://generativelanguage.googleapis.com/v1beta/files/clip1:download?alt=media"


def any_answer(call):
    """An object that every SDK method can read, with an id that depends only on the path."""
    if command := call.headers.get("x-goog-upload-command"):
        link = f"http://{call.headers['host']}{call.path}?upload_id=upload-1"
        status = "active" if command == "start" else "final"
        headers = {"x-goog-upload-url": link, "x-goog-upload-status": status}
        return web.json_response({"name": f"{STORE}/upload/operations/1"}, headers=headers)
    if call.path.endswith("/interactions"):
        step = {"type": "model_output", "content": [{"type": "video", "uri": CLIP}]}
        return web.json_response({"id": "talk-1", "status": "completed", "steps": [step]})
    id = call.path.split("/")[2] + "-1"
    return web.json_response({"id": id, "name": STORE, "data": [], "file": {"id": "files-2"}})


def openai_makes(sdk):
    yield sdk.files.create(file=SOUND, purpose="user_data")
    yield sdk.vector_stores.create(name="Notes")
    yield sdk.containers.create(name="Box")
    yield sdk.conversations.create()
    yield sdk.videos.create(model="sim-video", prompt=JSON_PROMPT, input_reference=SOUND)
    yield sdk.images.edit(image=SOUND, prompt=JSON_PROMPT)
    yield sdk.uploads.create(bytes=1, filename="a", mime_type="a/b", purpose="user_data")


def openai_uses(sdk):
    stores, store, box = sdk.vector_stores, "vector_stores-1", "containers-1"
    yield stores.search(store, query="a b", filters={"type": "eq", "key": "a", "value": 1})
    yield stores.files.create(store, file_id="files-1", attributes={"file_id": "ours"})
    yield stores.files.list(store, filter="completed", after="files-1")
    yield stores.files.update("files-1", vector_store_id=store, attributes={"a": 1})
    yield stores.files.content("files-1", vector_store_id=store)
    yield stores.files.delete("files-1", vector_store_id=store)
    yield stores.file_batches.create(store, files=[{"file_id": "files-1"}])
    yield stores.file_batches.list_files("vsfb_1", vector_store_id=store)
    yield stores.file_batches.cancel("vsfb_1", vector_store_id=store)
    yield sdk.containers.files.create(box, file=SOUND)
    yield sdk.containers.files.create(box, file_id="files-1")
    yield sdk.containers.files.content.retrieve("cfile_1", container_id=box)
    yield sdk.containers.delete(box)
    yield sdk.conversations.items.create(
        "conversations-1", items=[{"role": "user", "content": "a"}]
    )
    yield sdk.conversations.items.delete("msg_1", conversation_id="conversations-1")
    yield sdk.videos.remix("videos-1", prompt="Slower")
    yield sdk.videos.download_content("videos-1", variant="thumbnail")
    yield sdk.uploads.parts.create("uploads-1", data=b"a")
    yield sdk.uploads.complete("uploads-1", part_ids=["part_1"])
    yield sdk.files.retrieve("files-2")


def gemini_makes(sdk):
    yield sdk.file_search_stores.create(config={"display_name": "Notes"})
    yield sdk.interactions.create(model=FLASH, input="A video")


def gemini_uses(sdk):
    stores, text = sdk.file_search_stores, {"mime_type": "text/plain"}
    yield stores.upload_to_file_search_store(
        file_search_store_name=STORE, file=io.BytesIO(b"a"), config=text
    )
    yield sdk.operations.get(genai.types.ImportFileOperation(name=f"{STORE}/operations/1"))
    yield stores.documents.list(parent=STORE, config={"page_token": "a+b/c="})
    yield stores.documents.delete(name=f"{STORE}/documents/a", config={"force": True})
    yield stores.download_media(media_id=f"{STORE}/media/a")
    yield stores.delete(name=STORE, config={"force": True})
    yield sdk.files.download(file=CLIP)


async def received(sim, *calls):
    """What the provider gets from these calls, apart from the boundaries of forms."""
    sim.reset()
    answer_with(sim, any_answer)
    for call in itertools.chain(*calls):
        await call
    return [(each.method, each.path, list(each.query.items()), body(each)) for each in sim.calls]


def body(call):
    return form_of(call) if "multipart" in call.headers.get("content-type", "") else call.raw


async def statuses(calls):
    found = set()
    for call in calls:
        with pytest.raises((openai.APIStatusError, genai.errors.APIError)) as raised:
            await call
        found.add(getattr(raised.value, "status_code", raised.value.code))
    return found


@pytest.mark.filterwarnings("ignore:The Sora API")
async def test_openais_stores_containers_videos_and_uploads(cluster, sim):
    own = closed_with(
        cluster, openai.AsyncOpenAI(base_url=f"{sim.url}/v1", api_key=KEYS["provider"])
    )
    through, direct = [
        await received(sim, openai_makes(sdk), openai_uses(sdk))
        for sdk in (openai_sdk(cluster), own)
    ]

    assert through == direct
    assert await statuses(openai_uses(openai_sdk(cluster, key=KEYS["bolt"]))) == {403}
    assert len(sim.calls) == len(direct)


async def test_geminis_file_search_stores_and_the_files_of_an_interaction(cluster, sim):
    own = gemini_sdk(cluster, KEYS["provider"], base_url=sim.url)
    through, direct = [
        await received(sim, gemini_makes(sdk), gemini_uses(sdk))
        for sdk in (gemini_sdk(cluster), own)
    ]

    assert through == direct
    assert await statuses(gemini_uses(gemini_sdk(cluster, KEYS["bolt"]))) == {403}
    assert len(sim.calls) == len(direct)


async def test_the_python_client_names_a_method_a_dialect_and_a_content_type(cluster, sim):
    acme, bolt = await cluster.client("acme"), await cluster.client("bolt")
    as_form = {"content_type": "multipart/form-data; boundary=cut", "dialect": "anthropic"}
    file = await acme.request("/v1/files", form(file="Text"), **as_form)
    url = f"/v1/files/{file.body['id']}/content"

    assert (await acme.request(url, method="GET", dialect="anthropic")).text == "Text"
    with pytest.raises(InvalidRequest, match="allow_state"):
        await bolt.request(url, method="GET", dialect="anthropic")
    sound = await acme.request("/v1/audio/speech", SPEECH | {"input": "a"})
    assert (sound.encoding, b64decode(sound.text)) == ("base64", speech_for("a"))
