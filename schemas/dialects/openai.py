"""OpenAI's API, and the servers that copy it."""

from __future__ import annotations

from typing import Any, ClassVar, cast
from urllib.parse import quote

import msgspec

from ..bodies.fingerprint import Json
from ..errors import Fault
from ..settings.models import Route
from . import openai_tools
from .base import (
    Contract,
    Dialect,
    Embedding,
    Generation,
    Input,
    Reading,
    Target,
    Traits,
    count_of,
    descend,
    invalid,
    is_zero,
    obj,
    objs,
    pack,
    text_of,
    trim,
    unpack,
)

_STORED = (
    *("file_id", "file_ids", "vector_store_ids", "container_id", "skill_id"),
    *("comparison_response_id", "cached_content", "cachedContent", "approval_request_id"),
)
# `extra_body` is where Gemini's OpenAI-compatible endpoint takes its own fields.
_MAY_REFER = ("messages", "input", "prompt_cache_options", "extra_body")


def _trim_messages(messages: object) -> None:
    for message in objs(messages):
        if message.get("role") in ("system", "developer", "user"):
            trim(message, "content")
            # Whitespace between two parts is inside the text, so only a lone part is trimmed.
            if len(parts := objs(message.get("content"))) == 1:
                trim(parts[0], "text")


class _Text(Generation):
    """What chat completions and Responses have in common."""

    turns: ClassVar[str]  # The field that holds the conversation.

    def output_format(self, body: Json) -> Json:
        raise NotImplementedError

    def traits(self, body: Json) -> Traits:
        traits = Traits(
            sampled=not is_zero(body.get("temperature")) and not _seeded(body),
            has_schema=self.output_format(body).get("type") in ("json_schema", "json_object"),
            max_output_tokens=count_of(
                body.get("max_completion_tokens")
                or body.get("max_tokens")
                or body.get("max_output_tokens")
            ),
        )
        added = openai_tools.added(body.get(self.turns))
        if added or "tools" in body or "functions" in body:
            self._add_tools(traits, body, openai_tools.listed(body) + added)
        online = text_of(body.get("model")).endswith(":online")
        if online or body.get("web_search_options") is not None:
            traits.tools.append("web_search")
        return traits

    def _add_tools(self, traits: Traits, body: Json, tools: list[Json]) -> None:
        choice = body.get("tool_choice", body.get("function_call"))
        only_function = len(tools) == 1 and tools[0].get("type") == "function"
        named = obj(choice).get("type", "function") == "function" and isinstance(choice, dict)
        forced = named or (choice == "required" and only_function)
        traits.has_schema |= forced
        members = openai_tools.members(tools)
        if any(map(openai_tools.may_act, tools + members)):
            traits.changes_state = "a hosted tool that may act"
        for tool in tools + members:
            if (kind := text_of(tool.get("type"))).startswith(openai_tools.READING_TOOLS):
                traits.tools.append("web_search" if kind.startswith("web_search") else kind)
        if not forced and choice != "none":
            # A namespace's name stands for its functions.
            for tool in tools:
                if (kind := text_of(tool.get("type"))).startswith(openai_tools.CALLER_TOOLS):
                    traits.tools.append(text_of(tool.get("name")) or kind)

    def contract(self, body: Json) -> Contract:
        wanted = self.output_format(body)
        listed, added = openai_tools.listed(body), openai_tools.added(body.get(self.turns))
        return Contract(
            json=wanted.get("type") in ("json_object", "json_schema"),
            schema=obj(wanted.get("schema")) or None,
            tools={
                text_of(tool.get("name")): obj(tool.get("parameters")) or None
                for tool in listed
                if tool.get("type") == "function"
            }
            # Namespaces and later items may reuse a name, so it does not say which schema applies.
            | {
                text_of(tool.get("name")): None
                for tool in added + openai_tools.members(listed + added)
            },
        )

    def references(self, body: Json) -> str:
        for name in ("previous_response_id", "conversation", "prompt"):
            if body.get(name):
                return name
        hosted = [tool for tool in objs(body.get("tools")) if tool.get("type") != "function"]
        for node in descend([hosted, *map(body.get, _MAY_REFER)]):
            if found := next((name for name in _STORED if node.get(name)), None):
                return found
            if isinstance(node.get("container"), str) or obj(node.get("audio")).get("id"):
                return "a stored container or audio id"
        for item in objs(body.get("input")):
            # An item with an id but no content of its own is looked up at the provider.
            looked_up = item.get("type") in ("item_reference", "reasoning")
            own = (
                ("encrypted_content",) if looked_up else ("content", "call_id", "encrypted_content")
            )
            if item.get("id") and not any(map(item.get, own)):
                return "item_reference"
        return ""


def _seeded(body: Json) -> bool:
    # llama.cpp and others take -1 to mean a random seed.
    seed = body.get("seed")
    return type(seed) is int and seed != -1


def _add_usage(reading: Reading, usage: Json) -> None:
    if usage:
        reading.tokens_in = count_of(usage.get("prompt_tokens") or usage.get("input_tokens"))
        reading.tokens_out = count_of(usage.get("completion_tokens") or usage.get("output_tokens"))


class Chat(_Text):
    path = "/v1/chat/completions"
    turns = "messages"

    def output_format(self, body: Json) -> Json:
        wanted = obj(body.get("response_format"))
        return obj(wanted.get("json_schema")) | wanted

    def trim_prompts(self, body: Json) -> None:
        _trim_messages(body.get("messages"))

    def read(self, reading: Reading, data: Json, streamed: bool) -> None:
        _add_usage(reading, obj(data.get("usage")))
        choices = objs(data.get("choices"))
        for choice in choices:
            index = count_of(choice.get("index"))
            message = obj(choice.get("delta" if streamed else "message"))
            if index not in reading.texts:
                reading.open_choices.add(index)
            reading.texts[index] = reading.texts.get(index, "") + text_of(message.get("content"))
            self._add_calls(reading, index, message)
            reason = choice.get("finish_reason")
            if reason or (message and not streamed):
                reading.open_choices.discard(index)
            reading.failed |= reason == "error"
            reading.cut |= reason in ("length", "content_filter") or bool(message.get("refusal"))
        reading.ended = bool(reading.texts) and not reading.open_choices
        reading.closing |= reading.ended

    def _add_calls(self, reading: Reading, choice: int, message: Json) -> None:
        legacy = [{"index": 0, "function": call} for call in objs(message.get("function_call"))]
        for call in objs(message.get("tool_calls")) + legacy:
            reading.other_calls |= bool(call.get("custom"))
            if function := obj(call.get("function")):
                name, index = text_of(function.get("name")), call.get("index")
                slot, call_id = (choice, count_of(index)), text_of(call.get("id"))
                number, known_id = reading.last_calls.get(slot, (None, ""))
                # Google leaves out the index or repeats it, so a name may also start a new call.
                if number is None or (name and (index is None or call_id not in ("", known_id))):
                    number = len(reading.calls)
                    reading.last_calls[slot] = number, call_id
                known = reading.calls.setdefault((choice, number), [name, ""])
                known[1] += text_of(function.get("arguments"))


class Responses(_Text):
    path = "/v1/responses"
    turns = "input"

    def output_format(self, body: Json) -> Json:
        return obj(obj(body.get("text")).get("format"))

    def traits(self, body: Json) -> Traits:
        traits = super().traits(body)
        if body.get("conversation"):
            traits.changes_state = "a conversation"
        elif body.get("background"):
            traits.changes_state = "a background job"
        elif body.get("prompt"):
            traits.changes_state = "a stored prompt, whose tools cannot be seen"
        elif any(item.get("type") == "mcp_approval_response" for item in objs(body.get("input"))):
            traits.changes_state = "an approval of a hosted tool's call"
        return traits

    def trim_prompts(self, body: Json) -> None:
        trim(body, "instructions")
        trim(body, "input")
        _trim_messages(body.get("input"))

    def read(self, reading: Reading, data: Json, streamed: bool) -> None:
        if streamed:
            kind = data.get("type")
            reading.failed |= kind == "error"
            if kind not in ("response.completed", "response.incomplete", "response.failed"):
                return
            data = obj(data.get("response"))
        status = data.get("status", "completed")
        reading.ended = reading.closing = "output" in data or "status" in data
        reading.failed |= status == "failed"
        reading.cut |= status != "completed"
        _add_usage(reading, obj(data.get("usage")))
        for index, item in enumerate(objs(data.get("output"))):
            kind = text_of(item.get("type"))
            if kind == "function_call":
                reading.calls[0, index] = [text_of(item.get(k)) for k in ("name", "arguments")]
            elif kind.startswith(openai_tools.CALLER_TOOLS) and kind.endswith("_call"):
                reading.other_calls = True
            elif kind == "message":
                parts = objs(item.get("content"))
                reading.cut |= any(part.get("type") == "refusal" for part in parts)
                # Earlier messages are commentary; the last is the answer.
                reading.texts[0] = "".join(text_of(part.get("text")) for part in parts)


class Images(Generation):
    path = "/v1/images/generations"

    def traits(self, body: Json) -> Traits:
        return Traits(sampled=not _seeded(body))

    def trim_prompts(self, body: Json) -> None:
        trim(body, "prompt")

    def contract(self, body: Json) -> Contract:
        return Contract()

    def read(self, reading: Reading, data: Json, streamed: bool) -> None:
        _add_usage(reading, obj(data.get("usage")))
        done = text_of(data.get("type")).endswith(".completed") if streamed else "data" in data
        reading.ended = reading.closing = reading.ended or done


class Embeddings(Embedding):
    path = "/v1/embeddings"

    def inputs(self, body: Json) -> list[Input]:
        given = body.get("input")
        many = isinstance(given, list) and not (given and type(cast(Any, given)[0]) is int)
        values = cast(list[object], given if many else [given])
        options = {k: v for k, v in body.items() if k not in ("input", "encoding_format", "model")}
        inputs: list[Input] = []
        for value in values:
            if isinstance(value, str):
                inputs.append(Input(options, value))
            elif isinstance(value, list) and set(map(type, cast(list[object], value))) == {int}:
                inputs.append(Input(options, cast(object, value), len(cast(list[int], value))))
            elif isinstance(value, msgspec.Raw) and (array := bytes(value)).startswith(b"["):
                inputs.append(Input(options, value, array.count(b",") + 1))  # Left unparsed.
            else:
                raise invalid("input must be text, a token array, or a list of either")
        return inputs

    def shape(self, body: Json) -> str:
        wanted = body.get("encoding_format") or "float"
        if wanted not in ("float", "base64"):
            raise invalid("encoding_format must be float or base64")
        return wanted

    def merge(self, options: Json, values: list[Any], model: str, route: Route | None) -> Json:
        body = {"model": model, "input": values, **options}
        # Base64 is a quarter of the size and needs no parsing, but Google refuses extra fields.
        return body | {"encoding_format": "base64"} if route and not route.is_google else body

    def vectors(self, data: Json) -> tuple[list[bytes], int, str]:
        rows = objs(data["data"])
        # Google leaves out an index of 0, and some servers leave out all of them.
        numbered = any("index" in row for row in rows)
        by_index = {row.get("index", 0 if numbered else n): row for n, row in enumerate(rows)}
        found = [by_index[index]["embedding"] for index in range(len(rows))]
        packed = [msgspec.convert(v, bytes) if isinstance(v, str) else pack(v) for v in found]
        usage = obj(data.get("usage"))
        tokens = count_of(usage.get("prompt_tokens") or usage.get("total_tokens"))
        return packed, tokens, text_of(data.get("model"))

    def row(self, shape: str, index: int, packed: bytes) -> Json:
        # The JSON encoder writes bytes as base64.
        value = packed if shape == "base64" else unpack(packed)
        return {"object": "embedding", "index": index, "embedding": value}

    def answer(self, shape: str, rows: list[Any], tokens: int, model: str) -> Json:
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"object": "list", "data": rows, "model": model, "usage": usage}


_ENDPOINTS = {each.path: each for each in (Chat(), Responses(), Embeddings(), Images())}


class OpenAI(Dialect):
    name = "openai"
    served = tuple(_ENDPOINTS)

    def resolve(self, path: str) -> Target | None:
        endpoint = _ENDPOINTS.get(path)
        return endpoint and Target(self, endpoint, path)

    def address(self, route: Route, path: str, model: str, stream: bool) -> str:
        base, tail = route.base_url.rstrip("/"), path.removeprefix("/v1")
        if route.kind != "azure":
            return base + tail
        # Responses is the one Azure path that names its deployment in the body.
        deployment = "" if path == Responses.path else f"/deployments/{quote(model, safe='')}"
        return f"{base}/openai{deployment}{tail}?api-version={route.api_version}"

    def credentials(self, route: Route, key: str) -> dict[str, str]:
        return {"api-key": key} if route.kind == "azure" else {"authorization": f"Bearer {key}"}

    def error(self, fault: Fault) -> Json:
        kind = "invalid_request_error" if fault.http_status < 429 else "carpool_error"
        return {
            "error": {"message": fault.message, "type": kind, "param": None, "code": fault.code}
        }

    def prompt(self, model: str, text: str, temperature: float | None) -> tuple[str, Json]:
        body: Json = {"model": model, "messages": [{"role": "user", "content": text}]}
        return Chat.path, body if temperature is None else body | {"temperature": temperature}

    def embed(self, model: str, texts: list[str], dimensions: int | None) -> tuple[str, Json]:
        width = {"dimensions": dimensions} if dimensions else {}
        return Embeddings.path, {"model": model, "input": texts, **width}

    def catalogue_address(self, route: Route, page: str) -> str:
        return f"{route.base_url.rstrip('/')}/models"

    def catalogue_page(self, data: Json) -> tuple[dict[str, Json], str]:
        entries = objs(data["data"])
        return {text_of(each.get("id")).removeprefix("models/"): each for each in entries}, ""

    def model(self, name: str, entry: Json) -> Json:
        return {"object": "model", "created": 0, "owned_by": "carpool"} | entry | {"id": name}

    def listing(self, models: dict[str, Json]) -> Json:
        return {"object": "list", "data": [self.model(*each) for each in models.items()]}
