"""Where OpenAI's requests name what is stored in an account, and where its answers bring ids."""

from __future__ import annotations

from collections.abc import Iterator

from ...bodies.fingerprint import Json
from ..gemini.state import google_file, is_elsewhere
from ..state import (
    Made,
    Reference,
    fields_in,
    ids_at,
    miscased,
    referring,
    referring_or_holding,
    texts_at,
)
from ..values import obj, objs, text_of
from .tools import CALLER_TOOLS

_ID_FIELDS = {
    *("file_id", "file_ids", "input_file_id", "vector_store_id", "vector_store_ids", "video_id"),
    *("previous_response_id", "comparison_response_id", "response_id", "conversation_id"),
    *("container_id", "skill_id", "tunnel_id", "approval_request_id", "continuation_id"),
    *("cached_content", "cachedContent"),  # Google's copy of the API takes these.
}
# Each holds an id, or an object that may have one.
_ID_OR_OBJECT_FIELDS = {"conversation", "container"}
# Each may hold an object with an id. As text, it is content or a name.
_OBJECT_FIELDS = {"audio", "voice", "video", "characters"}
_URL_FIELDS = {"url", "image_url", "file_url", "audio_url", "video_url"}
_CALLERS_DATA = {
    *("metadata", "attributes", "parameters", "arguments", "schema", "json_schema", "guided_json"),
    *("input_schema", "output_schema", "structured_outputs", "chat_template_kwargs", "documents"),
}
_is_miscased = miscased(
    (
        *(*_ID_FIELDS, *_ID_OR_OBJECT_FIELDS, *_OBJECT_FIELDS, *_URL_FIELDS),
        *("id", "type", "input", "items", "prompt", "data_sources", "request_id"),
    )
)
_response_ids = ids_at("id", "response.id")
_item_ids = ids_at("id", "container_id", "environment.container_id")


def references(body: Json) -> Iterator[Reference]:
    if isinstance(body.get("prompt"), dict):
        yield Reference(field="a stored prompt")
    if body.get("request_id") and "input" in body:  # vLLM gives the response this very id.
        yield Reference(field="request_id")
    for name, value in fields_in(body, opaque=_CALLERS_DATA):
        if name in _ID_FIELDS:
            yield from referring(name, value)
        elif name in _ID_OR_OBJECT_FIELDS:
            yield from referring_or_holding(name, value)
        elif name in _OBJECT_FIELDS:
            for holder in objs(value):
                yield from referring(name, holder.get("id"))
        elif name in _URL_FIELDS and isinstance(value, str):
            # Many a web site has a `/v1/files/` of its own.
            if not is_elsewhere(value) and (stored := google_file(value)):
                yield Reference(field=name, id=stored)
        elif (name == "data_sources" and value) or _is_miscased(name):
            yield Reference(field=name)
    for item in objs(body.get("input")) + objs(body.get("items")):
        if not _stands_alone(item):
            yield from referring("an input item's id", item.get("id"))


def _stands_alone(item: Json) -> bool:
    """Whether an input item is known to bring all its content. Any other is looked up by its id."""
    kind = item.get("type")
    if kind in (None, "message"):
        return bool(item.get("role") and item.get("content"))
    if kind in ("reasoning", "compaction"):
        return bool(item.get("encrypted_content"))
    is_callers = text_of(kind).startswith(CALLER_TOOLS) or text_of(kind).endswith("_call_output")
    return is_callers and bool(item.get("call_id"))


def made_by_response(data: Json) -> Iterator[Made]:
    """The ids in a response, or in one event of its stream."""
    yield from _response_ids(data)
    for item in objs(data.get("item") or obj(data.get("response", data)).get("output")):
        yield from _item_ids(item)
        # A message that cites a file in a container names it again when it is sent back.
        for part in objs(item.get("content")):
            for note in objs(part.get("annotations")):
                if note.get("type") == "container_file_citation":
                    yield from map(Made, texts_at(note, "file_id"))


def made_by_compaction(data: Json) -> Iterator[Made]:
    """The other items of its output are the caller's own, with whatever ids the caller gave."""
    for item in objs(data.get("output")):
        if item.get("type") == "compaction":
            yield from _item_ids(item)
