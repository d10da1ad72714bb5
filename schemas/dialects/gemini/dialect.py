"""Gemini's paths, keys, errors and catalogue."""

from __future__ import annotations

import re
from collections.abc import Iterable
from urllib.parse import quote

from ...bodies.fingerprint import Json
from ...errors import Fault
from ..base import Dialect, HttpRequest, RouteKind, Service, Target
from ..endpoint import BodyKind, Endpoint, RouteAddress
from ..state import Reference
from ..values import objs, text_of
from . import state
from .embeddings import Embed
from .generation import CountTokens, Generate
from .passed import PASSED
from .refusals import GeminiRefusals

_PATH = re.compile(r"/(?P<version>v1|v1beta)/models/(?P<model>\w[\w.-]*):(?P<action>\w+)", re.ASCII)
_KEY_HEADER = "x-goog-api-key"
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


_GENERATE, _EMBED, _COUNT = Generate(), Embed(), CountTokens()
# By what follows the colon in a path.
_ACTIONS: dict[str, Endpoint] = {
    "generateContent": _GENERATE,
    "streamGenerateContent": _GENERATE,
    "embedContent": _EMBED,
    "batchEmbedContents": _EMBED,
    "countTokens": _COUNT,
}


class Gemini(Dialect):
    name = "gemini"
    kinds = (RouteKind(name="gemini", gen_ai_name="gcp.gemini"),)
    endpoints = (_GENERATE, _EMBED, _COUNT)
    passed = PASSED
    refusals = GeminiRefusals()
    service = Service(
        host="generativelanguage.googleapis.com",
        base_url="https://generativelanguage.googleapis.com",
        key_variables=("GEMINI_API_KEY", "GOOGLE_API_KEY"),
        day_timezone="America/Los_Angeles",
    )
    model_prefixes = ("gemini",)
    model_name_prefix = "models/"
    tiers = ("flex",)
    key_headers = (_KEY_HEADER,)
    key_parameters = ("key",)
    timeout_headers = ("x-server-timeout",)
    catalogue_paths = ("/v1/models", "/v1beta/models")
    own_headers = (
        "api-revision",
        *(f"x-goog-upload-{name}" for name in ("protocol", "command", "offset", "file-name")),
        *(f"x-goog-upload-header-content-{name}" for name in ("length", "type")),
    )
    answer_headers = (
        "content-disposition",
        *(f"x-goog-upload-{name}" for name in ("status", "size-received", "chunk-granularity")),
    )
    link_header = "x-goog-upload-url"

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
            own_path=f"/{found['version']}/models/{{model}}:{found['action']}",
        )

    def recognises(self, request: HttpRequest) -> bool:
        path = request.path
        if ":" in path and "/models/" in path and request.method == "POST":
            return True
        if path.startswith(("/v1beta", "/upload/", "/download/")) or _KEY_HEADER in request.headers:
            return True
        # Others list their models at /v1/models too, so only the key says who is asking.
        return bool(request.query_string) and "key" in request.query

    def references(self, body: Json) -> Iterable[Reference]:
        return state.references(body)

    def carries_bytes(self, target: Target, content_type: str) -> bool:
        # Its SDK labels the chunks of a file as JSON.
        is_start = "json" in content_type and "upload_id=" not in target.query
        return target.endpoint.body_kind is BodyKind.BYTES and not is_start

    def streams_as_array(self, request: HttpRequest) -> bool:
        return request.query.get("alt") != "sse"

    def is_service_path(self, path: str) -> bool:
        return not path.rstrip("/").endswith("/openai")  # Google's copy of OpenAI's API.

    def bad_key_statuses(self, route: RouteAddress) -> tuple[int, ...]:
        return (400, 401)

    def usual_tiers(self, route: RouteAddress) -> tuple[str, ...]:
        assert self.service is not None
        return self.tiers if self.service.is_at(route.base_url) else ()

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
