"""Reads and answers Anthropic's Messages API."""

import math
from collections.abc import Mapping
from typing import Any

import orjson
from aiohttp import web

from .call import Call, Json
from .encoding import named_event
from .openai_dialect import text_in

_TAKES_A_TEMPERATURE = "2023-06-01"
_PAGE = 20
_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    529: "overloaded_error",
}


def anthropic_error(
    status: int, message: str = "Simulated error.", *, retry_after_s: float | None = None
) -> web.Response:
    error = {"type": _TYPES.get(status, "api_error"), "message": message}
    headers = {} if retry_after_s is None else {"retry-after": str(math.ceil(retry_after_s))}
    body = {"type": "error", "error": error, "request_id": "req_simulated"}
    return web.json_response(body, status=status, headers=headers)


def read(call: Call, dimensions: int, max_inputs: int) -> None:
    body, version = call.body, call.headers.get("anthropic-version")
    if version is None:
        raise ValueError("anthropic-version: header is required")
    if version != _TAKES_A_TEMPERATURE and "temperature" in body:
        raise ValueError("temperature: not supported under this version")
    if call.endpoint == "messages" and "max_tokens" not in body:
        raise ValueError("max_tokens: Field required")
    call.model, call.stream = body["model"], bool(body.get("stream"))
    schema: Any = body.get("output_config", {}).get("format", {}).get("schema")
    choice = body.get("tool_choice", {})
    if choice.get("type") in ("tool", "any"):
        tool = [each for each in body["tools"] if choice.get("name") in (None, each["name"])][-1]
        call.tool, schema = tool["name"], tool["input_schema"]
    turns = [("system", text_in(body.get("system")))]
    turns += [(message["role"], text_in(message["content"])) for message in body["messages"]]
    call.compose(turns, sampled=body.get("temperature") != 0, schema=schema)


def answer(call: Call) -> Json:
    if call.endpoint == "messages/count_tokens":
        return {"input_tokens": call.prompt_tokens}
    block: Json = {"type": "text", "text": call.text}
    if call.tool:
        block = {"type": "tool_use", "id": f"toolu_{call.id}", "name": call.tool}
        block["input"] = orjson.loads(call.text)
    return {
        "id": f"msg_{call.id}",
        "type": "message",
        "role": "assistant",
        "model": call.model,
        "content": [block],
        "stop_reason": "tool_use" if call.tool else "end_turn",
        "stop_sequence": None,
        "usage": _usage(call),
    }


def _usage(call: Call) -> Json:
    """Unlike other APIs, it leaves cached tokens out of the input."""
    cached = {
        "cache_read_input_tokens": call.cached_tokens,
        "cache_creation_input_tokens": call.written_tokens,
    }
    tokens_in = call.prompt_tokens - sum(cached.values())
    usage = {"input_tokens": tokens_in, "output_tokens": call.completion_tokens}
    return usage | cached if any(cached.values()) else usage


def frames(call: Call) -> list[bytes]:
    whole = answer(call)
    usage = whole["usage"] | {"output_tokens": 1}
    empty: Json = {"input": {}} if call.tool else {"text": ""}
    kind, field = ("input_json_delta", "partial_json") if call.tool else ("text_delta", "text")
    stop = {"stop_reason": whole["stop_reason"], "stop_sequence": None}
    events: list[tuple[str, Json]] = [
        (
            "message_start",
            {"message": whole | {"content": [], "stop_reason": None, "usage": usage}},
        ),
        ("content_block_start", {"index": 0, "content_block": whole["content"][0] | empty}),
        ("ping", {}),
        *(
            ("content_block_delta", {"index": 0, "delta": {"type": kind, field: piece}})
            for piece in call.pieces()
        ),
        ("content_block_stop", {"index": 0}),
        ("message_delta", {"delta": stop, "usage": {"output_tokens": call.completion_tokens}}),
        ("message_stop", {}),
    ]
    return [named_event(name, fields) for name, fields in events]


def listing(models: list[str], query: Mapping[str, str]) -> Json:
    start = models.index(query["after_id"]) + 1 if "after_id" in query else 0
    names = models[start : start + int(query.get("limit") or _PAGE)]
    usual = {"type": "model", "created_at": "2026-01-01T00:00:00Z"}
    return {
        "data": [usual | {"id": name, "display_name": name.title()} for name in names],
        "has_more": start + len(names) < len(models),
        "first_id": names[0] if names else None,
        "last_id": names[-1] if names else None,
    }
