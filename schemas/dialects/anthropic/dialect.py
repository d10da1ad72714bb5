"""Anthropic's paths, keys, errors and catalogue."""

from __future__ import annotations

from collections.abc import Iterable
from urllib.parse import quote

import msgspec

from ...bodies.fingerprint import Json
from ...errors import Fault
from ..base import Dialect, HttpRequest, RouteKind, Service
from ..endpoint import RouteAddress
from ..state import Reference
from ..values import error_in, objs, text_of
from . import state
from .generation import CountTokens, Messages
from .passed import PASSED
from .refusals import ERROR_TYPES, AnthropicRefusals

_VERSION_HEADER = "anthropic-version"
_PROMPT_OUTPUT_TOKENS = 4096  # The API needs a cap, and every model takes this one.


class Anthropic(Dialect):
    name = "anthropic"
    kinds = (RouteKind(name="anthropic"),)
    endpoints = (Messages(), CountTokens())
    passed = PASSED
    refusals = AnthropicRefusals()
    service = Service(
        host="api.anthropic.com",
        base_url="https://api.anthropic.com",
        key_variables=("ANTHROPIC_API_KEY",),
    )
    model_prefixes = ("claude",)
    key_headers = ("x-api-key",)
    own_headers = (_VERSION_HEADER, "anthropic-beta")
    # For a caller that names no version. This one takes a temperature.
    default_headers = ((_VERSION_HEADER, "2023-06-01"),)

    def recognises(self, request: HttpRequest) -> bool:
        # Its SDK's key and its list of models look like OpenAI's, so only this header tells.
        return _VERSION_HEADER in request.headers or request.path.startswith(Messages.path)

    def references(self, body: Json) -> Iterable[Reference]:
        return state.references(body)

    def is_service_path(self, path: str) -> bool:
        return not path.strip("/")  # Under /v1 the same host also has a copy of OpenAI's API.

    def address(self, route: RouteAddress, path: str, model: str, stream: bool) -> str:
        return route.base_url.rstrip("/") + path

    def credentials(self, route: RouteAddress, key: str) -> dict[str, str]:
        # The current SDK sends the second and older ones the first, and so servers read either.
        return {"x-api-key": key, "authorization": f"Bearer {key}"}

    def error(self, fault: Fault) -> Json:
        status = fault.http_status
        kind = ERROR_TYPES.get(status) or ERROR_TYPES[400 if status < 500 else 500]
        details = {"error_code": fault.code}
        return {
            "type": "error",
            "error": {"type": kind, "message": fault.message, "details": details},
        }

    def error_event(self, fault: Fault, provider_body: bytes) -> bytes:
        theirs = error_in(provider_body)
        error = {"type": "error", "error": theirs} if "message" in theirs else self.error(fault)
        # Its SDKs drop an event that has no name.
        return b"event: error\ndata: %b\n\n" % msgspec.json.encode(error)

    def prompt(self, model: str, text: str, temperature: float | None) -> tuple[str, Json]:
        messages = [{"role": "user", "content": text}]
        body: Json = {"model": model, "max_tokens": _PROMPT_OUTPUT_TOKENS, "messages": messages}
        return Messages.path, body if temperature is None else body | {"temperature": temperature}

    def catalogue_address(self, route: RouteAddress, page: str) -> str:
        after = f"&after_id={quote(page, safe='')}" if page else ""
        return f"{route.base_url.rstrip('/')}/v1/models?limit=1000{after}"

    def catalogue_page(self, data: Json) -> tuple[dict[str, Json], str]:
        models = {text_of(each.get("id")): each for each in objs(data["data"])}
        return models, text_of(data.get("last_id")) if data.get("has_more") else ""

    def model(self, name: str, entry: Json) -> Json:
        usual = {"display_name": name, "created_at": "1970-01-01T00:00:00Z", "lifecycle": "active"}
        return usual | entry | {"type": "model", "id": name}

    def listing(self, models: dict[str, Json]) -> Json:
        return {
            "data": [self.model(name, entry) for name, entry in models.items()],
            "has_more": False,
            "first_id": next(iter(models), None),
            "last_id": next(reversed(models), None),
        }
