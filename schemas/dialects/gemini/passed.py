"""The rest of what Gemini's SDKs call to use a model. Nothing else is sent with a route's key."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ...bodies.fingerprint import Json
from ..endpoint import BodyKind
from ..passing import Paging, Passed, Runs
from ..state import Made, ids_at, texts_at
from ..values import obj, objs
from .state import google_file

_VERSIONS = ("v1", "v1beta")
_BYTES, _MODEL = BodyKind.BYTES, Runs.MODEL
_name = ids_at("name", lasting=True)
_batch = ids_at("name", "metadata.output.responsesFile", "response.responsesFile", lasting=True)
_interaction_ids = ids_at("id", "environment_id", "interaction.id", "interaction.environment_id")
_brief_name = ids_at("name")


def _pages(items: str) -> Paging:
    return Paging(
        items=items,
        id="name",
        size="pageSize",
        token_field="nextPageToken",
        token_parameter="pageToken",
    )


def _files_at(data: Json, path: str) -> Iterator[Made]:
    return (Made(id=name) for address in texts_at(data, path) if (name := google_file(address)))


def _video_operation(data: Json) -> Iterator[Made]:
    yield from _brief_name(data)
    yield from _files_at(data, "response.generateVideoResponse.generatedSamples.video.uri")


def _interaction(data: Json) -> Iterator[Made]:
    """Its own ids, and the pictures, sound and videos that it delivers as files."""
    yield from _interaction_ids(data)
    yield from _files_at(data, "delta.uri")
    for step in objs(data.get("step") or obj(data.get("interaction", data)).get("steps")):
        if step.get("type") == "model_output":
            yield from _files_at(step, "content.uri")


_IN_EACH_VERSION = (
    Passed("POST", "/v1/models/{model}:predict", runs=_MODEL),
    Passed("POST", "/v1/models/{model}:predictLongRunning", runs=_MODEL, makes=_video_operation),
    Passed("GET", "/v1/{models/*/operations/id}", makes=_video_operation),
    Passed("POST", "/v1/decisions", runs=_MODEL),
    Passed("POST", "/v1/interactions", runs=_MODEL, makes=_interaction),
    Passed("GET", "/v1/interactions/{id}", makes=_interaction),
    Passed("DELETE", "/v1/interactions/{id}"),
    Passed("POST", "/v1/interactions/{id}/cancel"),
    Passed("POST", "/v1/cachedContents", runs=_MODEL, makes=_name),
    Passed("GET", "/v1/cachedContents", lists=_pages("cachedContents")),
    Passed("GET PATCH DELETE", "/v1/{cachedContents/id}"),
    # Files and batches
    Passed("POST", "/upload/v1/files", body_kind=_BYTES, makes=ids_at("file.name")),
    Passed("GET", "/v1/files", lists=_pages("files")),
    Passed("GET DELETE", "/v1/{files/id}"),
    Passed("GET", "/v1/{files/id}:download"),
    Passed("GET", "/download/v1/{files/id}:download"),
    Passed("POST", "/v1/models/{model}:batchGenerateContent", runs=Runs.BATCH, makes=_batch),
    Passed("POST", "/v1/models/{model}:asyncBatchEmbedContent", runs=Runs.BATCH, makes=_batch),
    Passed("GET", "/v1/batches", lists=_pages("operations"), makes=_batch),
    Passed("GET", "/v1/{batches/id}", makes=_batch),
    Passed("DELETE", "/v1/{batches/id}"),
    Passed("POST", "/v1/{batches/id}:cancel"),
    # What file search works on
    Passed("POST", "/v1/fileSearchStores", makes=_name),
    Passed("GET", "/v1/fileSearchStores", lists=_pages("fileSearchStores")),
    Passed("GET DELETE", "/v1/{fileSearchStores/id}"),
    Passed("POST", "/v1/{fileSearchStores/id}:importFile"),
    Passed("POST", "/upload/v1/{fileSearchStores/id}:uploadToFileSearchStore", body_kind=_BYTES),
    Passed("GET", "/v1/{fileSearchStores/id}/operations/*"),
    Passed("GET", "/v1/{fileSearchStores/id}/upload/operations/*"),
    Passed("GET", "/v1/{fileSearchStores/id}/documents"),
    Passed("GET DELETE", "/v1/{fileSearchStores/id}/documents/*"),
    Passed("GET", "/v1/{fileSearchStores/id}/media/*"),
)
PASSED = tuple(
    replace(endpoint, path=endpoint.path.replace("/v1/", f"/{version}/"))
    for version in _VERSIONS
    for endpoint in _IN_EACH_VERSION
)
