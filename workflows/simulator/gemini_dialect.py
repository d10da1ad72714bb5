"""Reads and answers Gemini's own endpoints."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any, cast

import orjson
from aiohttp import web

from .answers import floats_for, tokens_in
from .call import GEMINI_MAX_INPUTS, JSON_MODE, Call, Json

REQUESTS_PER_MINUTE = "GenerateRequestsPerMinutePerProjectPerModel"
TOKENS_PER_MINUTE = "GenerateContentInputTokensPerModelPerMinute"
_RPC = "type.googleapis.com/google.rpc."
_STATUSES = {
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    402: "RESOURCE_EXHAUSTED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
    500: "INTERNAL",
    503: "UNAVAILABLE",
    504: "DEADLINE_EXCEEDED",
}


def gemini_error(
    status: int,
    message: str = "Simulated error.",
    *,
    retry_after_s: float | None = None,
    quota_id: str = REQUESTS_PER_MINUTE,
    reason: str | None = None,
    wrapped: bool = False,
) -> web.Response:
    """A Google error; `wrapped` puts it in a list, as the OpenAI-compatible endpoint does."""
    details: list[Json] = []
    if status == 429:
        details.append({"@type": _RPC + "QuotaFailure", "violations": [{"quotaId": quota_id}]})
    if retry_after_s is not None:
        details.append({"@type": _RPC + "RetryInfo", "retryDelay": f"{retry_after_s:g}s"})
    if reason:
        details.append({"@type": _RPC + "ErrorInfo", "reason": reason})
    error: Json = {"code": status, "message": message, "status": _STATUSES.get(status, "UNKNOWN")}
    body = {"error": error | {"details": details} if details else error}
    raw = orjson.dumps([body] if wrapped else body)
    return web.Response(status=status, body=raw, content_type="application/json")


@cache
def _snake(name: str) -> str:
    return re.sub("(?=[A-Z])", "_", name).lower()


def _get(message: Any, *names: str) -> Any:
    """Follow fields in either spelling; None if one is missing."""
    for name in names:
        message = message.get(name, message.get(_snake(name))) if message else None
    return message


def _many(value: Any) -> list[Any]:
    """A lone object may stand in for a list of one."""
    return cast(list[Any], value) if isinstance(value, list) else [value] if value else []


def _text(content: Any) -> str:
    return "\n".join(part["text"] for part in _many(_get(content, "parts")) if "text" in part)


def read(call: Call, dimensions: int, max_inputs: int) -> None:
    body = call.body
    if call.endpoint in ("embedContent", "batchEmbedContents"):
        return _read_embeddings(call, dimensions, min(max_inputs, GEMINI_MAX_INPUTS))
    config = _get(body, "generationConfig")
    schema: Any = _get(config, "responseJsonSchema") or _get(config, "responseSchema")
    if schema is None and _get(config, "responseMimeType") == "application/json":
        schema = JSON_MODE
    calling = _get(body, "toolConfig", "functionCallingConfig")
    if _get(calling, "mode") == "ANY":
        allowed = _get(calling, "allowedFunctionNames")
        tool = [
            function
            for group in _many(body["tools"])
            for function in _many(_get(group, "functionDeclarations"))
            if not allowed or function["name"] in allowed
        ][-1]
        call.tool = tool["name"]
        schema = _get(tool, "parametersJsonSchema") or tool.get("parameters") or {"type": "object"}
    call.stream = call.endpoint == "streamGenerateContent"
    call.choices = _get(config, "candidateCount") or 1
    turns = [("system", _text(_get(body, "systemInstruction")))]
    turns += [(turn.get("role") or "user", _text(turn)) for turn in _many(body["contents"])]
    sampled = _get(config, "temperature") != 0 and _get(config, "seed") is None
    call.compose(turns, sampled=sampled, schema=schema)


def _read_embeddings(call: Call, dimensions: int, max_inputs: int) -> None:
    batch = call.endpoint == "batchEmbedContents"
    requests = _many(call.body["requests"]) if batch else [call.body]
    for request in requests:
        if batch and request["model"] != f"models/{call.model}":
            raise ValueError("Each request must name the model of the path.")
        # Several parts give one fused vector; a part that is not text counts as its JSON.
        parts = _many(request["content"]["parts"])
        texts = (p["text"] if "text" in p else orjson.dumps(p).decode() for p in parts)
        call.inputs.append("\n".join(texts))
        options: Json = request | (_get(request, "embedContentConfig") or {})
        width = _get(options, "outputDimensionality") or dimensions
        call.shapes.append((width, _get(options, "taskType")))
    if not requests or not all(call.inputs):
        raise ValueError("The content to embed must not be empty.")
    if len(requests) > max_inputs:
        raise ValueError(f"at most {max_inputs} requests can be in one batch")
    call.prompt_tokens = sum(map(tokens_in, call.inputs))


def answer(call: Call) -> Json:
    if call.endpoint == "countTokens":
        return {"totalTokens": call.prompt_tokens}
    if not call.inputs:
        return _chunk(call, call.text, last=True)
    pairs = zip(call.inputs, call.shapes, strict=True)
    rows = [{"values": floats_for(input, *shape)} for input, shape in pairs]
    body: Json = {"embedding": rows[0]} if call.endpoint == "embedContent" else {"embeddings": rows}
    return body | {"usageMetadata": {"promptTokenCount": call.prompt_tokens}}


def frames(call: Call) -> list[bytes]:
    # Gemini never splits a function call between chunks.
    *pieces, final = [call.text] if call.tool else call.pieces()
    chunks = [
        *(_chunk(call, piece, last=False) for piece in pieces),
        _chunk(call, final, last=True),
    ]
    if call.query.get("alt") == "sse":
        return [b"data: %b\r\n\r\n" % orjson.dumps(chunk) for chunk in chunks]
    items = [(b",\r\n" if i else b"[") + orjson.dumps(chunk) for i, chunk in enumerate(chunks)]
    return [*items, b"]"]


def listing(models: list[str], query: Mapping[str, str]) -> Json:
    start = int(query.get("pageToken") or 0)
    end = start + (int(query.get("pageSize") or 0) or 50)
    page = [
        {
            "name": f"models/{name}",
            "supportedGenerationMethods": [
                "embedContent" if "embed" in name else "generateContent"
            ],
        }
        for name in models[start:end]
    ]
    return {"models": page, "nextPageToken": str(end)} if end < len(models) else {"models": page}


def _chunk(call: Call, text: str, *, last: bool) -> Json:
    part: Json = {"text": text}
    if call.tool:
        part = {"functionCall": {"name": call.tool, "args": orjson.loads(text)}}
    candidate: Json = {"content": {"role": "model", "parts": [part]}}
    usage: Json = {"promptTokenCount": call.prompt_tokens, "totalTokenCount": call.prompt_tokens}
    if call.cached_tokens:
        usage["cachedContentTokenCount"] = call.cached_tokens
    if call.tier:
        usage["serviceTier"] = call.tier
    if last:
        candidate["finishReason"] = "STOP"
        usage["candidatesTokenCount"] = call.completion_tokens
        usage["totalTokenCount"] = call.total_tokens
    return {
        "candidates": [candidate | {"index": i} for i in range(call.choices)],
        "usageMetadata": usage,
        "modelVersion": call.model,
        "responseId": call.id,
    }
