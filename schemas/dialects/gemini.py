"""Google's Gemini API. Every field may be spelled in camelCase or in snake_case."""

from __future__ import annotations

import re
from functools import cache, lru_cache
from typing import Any, cast
from urllib.parse import quote

import msgspec
from pydantic.alias_generators import to_camel, to_snake

from ..bodies.fingerprint import Json
from ..errors import Fault
from .base import (
    Contract,
    Dialect,
    Embedding,
    Generation,
    HttpRequest,
    Input,
    Reading,
    RouteAddress,
    RouteKind,
    Service,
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
from .refusals import RefusalReader, duration_s, message_of

_PATH = re.compile(r"/(?P<version>v1|v1beta)/models/(?P<model>\w[\w.-]*):(?P<action>\w+)", re.ASCII)
_KEY_HEADER = "x-goog-api-key"
_NO_QUOTA = re.compile(r"limit: 0\b|credits are depleted")
_WIDTH_FIELDS = ("outputDimensionality", "output_dimensionality")
_READING_TOOLS = {"googleSearch", "googleSearchRetrieval", "googleMaps", "urlContext", "fileSearch"}
_STATUSES = {
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    402: "RESOURCE_EXHAUSTED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    410: "CANCELLED",
    429: "RESOURCE_EXHAUSTED",
    500: "INTERNAL",
    504: "DEADLINE_EXCEEDED",
}
_snake = cache(to_snake)
# Respelling a name is slow, and the API has far fewer and shorter ones than this.
_MAX_FIELDS, _MAX_FIELD_CHARS = 256, 256
_camel = lru_cache(maxsize=_MAX_FIELDS)(to_camel)


def _check_fields(holders: list[Json]) -> None:
    names = {name for holder in holders for name in holder}
    if len(names) > _MAX_FIELDS or any(len(name) > _MAX_FIELD_CHARS for name in names):
        raise invalid("The tools or requests have fields that are not the API's")


def _get(holder: Json, name: str) -> Any:
    """The field with this camelCase name, in either spelling."""
    value = holder.get(name)
    return holder.get(_snake(name)) if value is None else value


def _functions(body: Json) -> list[Json]:
    tools = objs(body.get("tools"))
    return [each for tool in tools for each in objs(_get(tool, "functionDeclarations"))]


def _schema(holder: Json, as_json: str, as_openapi: str) -> Json | None:
    return obj(_get(holder, as_json) or _from_openapi(_get(holder, as_openapi))) or None


def _from_openapi(node: object) -> Json:
    """The checkable part of Gemini's own schema language, as JSON Schema."""
    given = obj(node)
    schema: Json = {}
    kind = text_of(given.get("type")).lower()
    if kind and kind != "type_unspecified":
        schema["type"] = kind
    if kind == "string" and given.get("enum"):
        schema["enum"] = given["enum"]
    if given.get("required"):
        schema["required"] = given["required"]
    if "items" in given:
        schema["items"] = _from_openapi(given["items"])
    if properties := obj(given.get("properties")):
        schema["properties"] = {name: _from_openapi(each) for name, each in properties.items()}
    if choices := objs(_get(given, "anyOf")):
        schema["anyOf"] = [_from_openapi(each) for each in choices]
    return {"anyOf": [schema, {"type": "null"}]} if given.get("nullable") else schema


def _stored(body: Json) -> str:
    """The field, if any, that refers to something stored at Google."""
    if body.get("cachedContent") or body.get("cached_content"):
        return "cachedContent"
    if any(_get(tool, "fileSearch") is not None for tool in objs(body.get("tools"))):
        return "fileSearch"
    uses_file = any(node.get("fileData") or node.get("file_data") for node in descend(body))
    return "fileData" if uses_file else ""


class Generate(Generation):
    path = "generateContent"

    def traits(self, body: Json) -> Traits:
        config = obj(_get(body, "generationConfig"))
        traits = Traits(
            sampled=not is_zero(config.get("temperature")) and type(config.get("seed")) is not int,
            has_schema=_get(config, "responseMimeType") == "application/json",
            max_output_tokens=count_of(_get(config, "maxOutputTokens")),
        )
        if tools := objs(body.get("tools")):
            _check_fields(tools)
        for tool in tools:
            for kind in (_camel(name) for name, value in tool.items() if value is not None):
                if kind in _READING_TOOLS or kind == "computerUse":
                    traits.tools.append(kind)
                elif kind != "functionDeclarations":
                    traits.changes_state = "a hosted tool that may act"
        calling = obj(_get(obj(_get(body, "toolConfig")), "functionCallingConfig"))
        mode = text_of(calling.get("mode")).upper()
        names = [text_of(function.get("name")) for function in _functions(body)]
        allowed = _get(calling, "allowedFunctionNames") or names
        if mode == "ANY" and isinstance(allowed, list) and len(cast(list[str], allowed)) == 1:
            traits.has_schema = True
        elif mode != "NONE":
            traits.tools += names
        return traits

    def trim_prompts(self, body: Json) -> None:
        for content in objs(body.get("contents")) + objs(_get(body, "systemInstruction")):
            parts = objs(content.get("parts"))
            if content.get("role") != "model" and len(parts) == 1:
                trim(parts[0], "text")

    def contract(self, body: Json) -> Contract:
        config = obj(_get(body, "generationConfig"))
        return Contract(
            json=_get(config, "responseMimeType") == "application/json",
            schema=_schema(config, "responseJsonSchema", "responseSchema"),
            tools={
                text_of(each.get("name")): _schema(each, "parametersJsonSchema", "parameters")
                for each in _functions(body)
            },
        )

    def references(self, body: Json) -> str:
        return _stored(body)

    def read(self, reading: Reading, data: Json, streamed: bool) -> None:
        if usage := obj(data.get("usageMetadata")):
            reading.tokens_in = count_of(usage.get("promptTokenCount"))
            reading.tokens_out = max(0, count_of(usage.get("totalTokenCount")) - reading.tokens_in)
        for candidate in objs(data.get("candidates")):
            index = count_of(candidate.get("index"))
            if index not in reading.texts:
                reading.open_choices.add(index)
                reading.texts[index] = ""
            for part in objs(obj(candidate.get("content")).get("parts")):
                if call := obj(part.get("functionCall")):
                    arguments = msgspec.json.encode(call.get("args", {})).decode()
                    name = text_of(call.get("name"))
                    reading.calls[index, len(reading.calls)] = [name, arguments]
                elif not part.get("thought"):
                    reading.texts[index] += text_of(part.get("text"))
            reason = candidate.get("finishReason")
            if reason or not streamed:
                reading.open_choices.discard(index)
                reading.cut |= reason not in ("STOP", None)
        blocked = bool(obj(data.get("promptFeedback")).get("blockReason"))
        reading.cut |= blocked
        reading.ended = reading.cut if not reading.texts else not reading.open_choices
        reading.closing |= reading.ended

    def ran_a_tool(self, data: Json) -> bool:
        return any(
            "executableCode" in part or "codeExecutionResult" in part
            for candidate in objs(data.get("candidates"))
            for part in objs(obj(candidate.get("content")).get("parts"))
        )


class Embed(Embedding):
    """`embedContent` and `batchEmbedContents`: one is a batch of one."""

    path = "batchEmbedContents"

    def inputs(self, body: Json) -> list[Input]:
        batched = "requests" in body
        common = {k: v for k, v in body.items() if batched and k not in ("requests", "model")}
        items = objs(body["requests"]) if batched else [body]
        complete = not isinstance(body.get("requests"), list) or len(items) == len(body["requests"])
        if not complete or not all(isinstance(item.get("content"), dict) for item in items):
            raise invalid("Each request needs a content object")
        _check_fields(items)
        # Options such as the task type are per item here, so they are part of the input. Several
        # parts in one content make one vector, so an item is never split further.
        return [
            Input(options=common, value={_camel(k): v for k, v in item.items() if k != "model"})
            for item in items
        ]

    def shape(self, body: Json) -> str:
        return "many" if "requests" in body else "one"

    def references(self, body: Json) -> str:
        return _stored(body)

    def merge(
        self, options: Json, values: list[Any], model: str, route: RouteAddress | None
    ) -> Json:
        # A value may be JSON already, so the model is spliced in rather than parsed and added.
        head = msgspec.json.encode({"model": f"models/{model}"})[:-1] + b","
        items = [msgspec.Raw(head + msgspec.json.encode(value)[1:]) for value in values]
        return {"requests": items, **options}

    def vectors(self, data: Json) -> tuple[list[bytes], int, str]:
        packed = [pack(row["values"]) for row in data["embeddings"]]
        return packed, count_of(obj(data.get("usageMetadata")).get("promptTokenCount")), ""

    def row(self, shape: str, index: int, packed: bytes) -> Json:
        return {"values": unpack(packed)}

    def answer(self, shape: str, rows: list[Any], tokens: int, model: str) -> Json:
        usage = {"usageMetadata": {"promptTokenCount": tokens}}
        return ({"embedding": rows[0]} if shape == "one" else {"embeddings": rows}) | usage

    def harmless_input(self, like: bytes) -> object:
        return {"content": {"parts": [{"text": "a"}]}}

    def asked_width(self, value: object) -> str | None:
        for node in descend(value):
            for name in _WIDTH_FIELDS:
                if name in node:
                    return str(node[name])
        return None


class GeminiRefusals(RefusalReader):
    def quota_is_spent(self, error: Json) -> bool:
        quota_ids = [
            text_of(violation.get("quotaId"))
            for detail in objs(error.get("details"))
            for violation in objs(detail.get("violations"))
        ]
        daily = any("PerDay" in name or "Daily" in name for name in quota_ids)
        return daily or _NO_QUOTA.search(message_of(error)) is not None

    def blames_key(self, error: Json) -> bool:
        return any(each.get("reason") == "API_KEY_INVALID" for each in objs(error.get("details")))

    def waits_s(self, error: Json) -> list[float]:
        delays = [text_of(detail.get("retryDelay")) for detail in objs(error.get("details"))]
        return [duration_s(delay) for delay in delays if delay]


_GENERATE, _EMBED = Generate(), Embed()
# By what follows the colon in a path.
_ACTIONS: dict[str, Generate | Embed] = {
    "generateContent": _GENERATE,
    "streamGenerateContent": _GENERATE,
    "embedContent": _EMBED,
    "batchEmbedContents": _EMBED,
}


class Gemini(Dialect):
    name = "gemini"
    kinds = (RouteKind(name="gemini"),)
    endpoints = (_GENERATE, _EMBED)
    refusals = GeminiRefusals()
    service = Service(
        host="generativelanguage.googleapis.com",
        base_url="https://generativelanguage.googleapis.com",
        key_variables=("GEMINI_API_KEY", "GOOGLE_API_KEY"),
    )
    model_prefixes = ("gemini",)
    key_headers = (_KEY_HEADER,)
    key_parameters = ("key",)
    timeout_headers = ("x-server-timeout",)
    catalogue_paths = ("/v1/models", "/v1beta/models")

    def served_paths(self) -> list[str]:
        return [f"/{{v1,v1beta}}/models/{{model}}:{action}" for action in _ACTIONS]

    def resolve(self, path: str) -> Target | None:
        found = _PATH.fullmatch(path)
        if found is None or found["action"] not in _ACTIONS:
            return None
        endpoint = _ACTIONS[found["action"]]
        stream = found["action"] == "streamGenerateContent"
        action = found["action"] if stream else endpoint.path
        return Target(
            dialect=self,
            endpoint=endpoint,
            path=f"/{found['version']}/models/{{model}}:{action}",
            model=found["model"],
            stream=stream,
        )

    def recognises(self, request: HttpRequest) -> bool:
        path = request.path
        if ":" in path and "/models/" in path and request.method == "POST":
            return True
        if path.startswith("/v1beta") or _KEY_HEADER in request.headers:
            return True
        # Others list their models at /v1/models too, so only the key says who is asking.
        return bool(request.query_string) and "key" in request.query

    def streams_as_array(self, request: HttpRequest) -> bool:
        return request.query.get("alt") != "sse"

    def is_service_path(self, path: str) -> bool:
        return not path.rstrip("/").endswith("/openai")  # Google's copy of OpenAI's API.

    def bad_key_statuses(self, route: RouteAddress) -> tuple[int, ...]:
        return (400, 401)

    def max_batch_inputs(self, route: RouteAddress) -> int:
        return 100

    def address(self, route: RouteAddress, path: str, model: str, stream: bool) -> str:
        path = path.format(model=quote(model, safe=""))
        return route.base_url.rstrip("/") + path + ("?alt=sse" if stream else "")

    def credentials(self, route: RouteAddress, key: str) -> dict[str, str]:
        return {_KEY_HEADER: key}

    def error(self, fault: Fault) -> Json:
        code = fault.http_status
        status = _STATUSES.get(code, "INVALID_ARGUMENT" if code < 500 else "UNAVAILABLE")
        info = {
            "@type": "type.googleapis.com/google.rpc.ErrorInfo",
            "reason": fault.code.upper(),
            "domain": "carpool",
        }
        return {
            "error": {"code": code, "message": fault.message, "status": status, "details": [info]}
        }

    def prompt(self, model: str, text: str, temperature: float | None) -> tuple[str, Json]:
        config = {} if temperature is None else {"generationConfig": {"temperature": temperature}}
        body = {"contents": [{"role": "user", "parts": [{"text": text}]}], **config}
        return f"/v1beta/models/{model}:generateContent", body

    def embed(self, model: str, texts: list[str], dimensions: int | None) -> tuple[str, Json]:
        width = {"outputDimensionality": dimensions} if dimensions else {}
        items = [{"content": {"parts": [{"text": text}]}, **width} for text in texts]
        return f"/v1beta/models/{model}:batchEmbedContents", {"requests": items}

    def catalogue_address(self, route: RouteAddress, page: str) -> str:
        # v1beta lists every model of v1, and the previews too.
        token = f"&pageToken={quote(page, safe='')}" if page else ""
        return f"{route.base_url.rstrip('/')}/v1beta/models?pageSize=1000{token}"

    def catalogue_page(self, data: Json) -> tuple[dict[str, Json], str]:
        entries = objs(data.get("models"))
        models = {text_of(each.get("name")).removeprefix("models/"): each for each in entries}
        return models, text_of(data.get("nextPageToken"))

    def model(self, name: str, entry: Json) -> Json:
        return entry | {"name": f"models/{name}"}

    def listing(self, models: dict[str, Json]) -> Json:
        return {"models": [self.model(name, entry) for name, entry in models.items()]}
