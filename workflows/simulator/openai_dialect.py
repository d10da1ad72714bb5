"""Reads and answers OpenAI's endpoints, with Azure's and Gemini's quirks on their paths."""

import base64
import math
import struct
import zlib
from collections.abc import Mapping
from typing import Any

import orjson
from aiohttp import web

from .answers import floats_for, tokens_in, vector_for
from .call import GEMINI_MAX_INPUTS, JSON_MODE, Call, Json
from .encoding import event, named_event

REASONER = "sim-reasoner"  # Its responses begin with a reasoning item.


def openai_error(
    status: int,
    message: str = "Simulated error.",
    *,
    code: str | None = None,
    type: str | None = None,
    retry_after_s: float | None = None,
    headers: Mapping[str, str] | None = None,
) -> web.Response:
    """An OpenAI error. A 429 is an ordinary rate limit unless `code` or `type` says otherwise."""
    if status == 429:
        code = code or type or "rate_limit_exceeded"
        type = type or ("requests" if code == "rate_limit_exceeded" else code)
    type = type or ("server_error" if status >= 500 else "invalid_request_error")
    body = orjson.dumps({"error": {"message": message, "type": type, "param": None, "code": code}})
    response = web.Response(
        status=status, body=body, headers=headers, content_type="application/json"
    )
    if retry_after_s is not None:
        response.headers["Retry-After"] = str(math.ceil(retry_after_s))
        if retry_after_s % 1:
            response.headers["retry-after-ms"] = str(math.ceil(retry_after_s * 1000))
    return response


def read(call: Call, dimensions: int, max_inputs: int) -> None:
    body = call.body
    call.model = call.model or body["model"]
    if call.endpoint == "embeddings":
        return _read_embeddings(call, body.get("dimensions") or dimensions, max_inputs)
    call.choices = body.get("n") or 1
    if call.endpoint == "images/generations":
        return call.compose([("user", body["prompt"])], sampled=True)

    if call.endpoint == "completions":
        messages, wanted = [{"role": "user", "content": body["prompt"]}], None
    elif call.endpoint.startswith("responses"):
        given = body["input"]
        messages = [{"role": "user", "content": given}] if isinstance(given, str) else given
        messages = [{"role": "system", "content": body.get("instructions")}, *messages]
        wanted: Any = body.get("text") and body["text"].get("format")
    else:
        messages, wanted = body["messages"], body.get("response_format")
    schema: Any = None
    if tool := _forced_tool(body) or _chosen_tool(call):
        call.tool, schema = tool["name"], tool.get("parameters") or {"type": "object"}
    elif wanted and wanted["type"] != "text":
        schema = wanted.get("json_schema", wanted).get("schema") or JSON_MODE
    call.stream = bool(body.get("stream"))
    turns = [(message.get("role", ""), text_in(message.get("content"))) for message in messages]
    sampled = body.get("temperature") != 0 and body.get("seed") is None
    call.compose(turns, sampled=sampled, schema=schema)


def text_in(content: Any) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] for part in content if "text" in part) if content else ""


def _forced_tool(body: Any) -> Json | None:
    choice = body.get("tool_choice")
    if choice in (None, "auto", "none"):
        return None
    tools = [tool.get("function", tool) for tool in body["tools"] if tool["type"] == "function"]
    if choice != "required" and (name := choice.get("function", choice).get("name")):
        return {tool["name"]: tool for tool in tools}[name]
    # Agent libraries list last the tool that ends the run; another would loop for ever.
    return tools[-1] if tools else None


def _chosen_tool(call: Call) -> Json | None:
    """The reasoning model calls its first tool, and answers once it has that tool's output."""
    if call.model != REASONER or b'"function_call_output"' in call.raw:
        return None
    return next(iter(call.body.get("tools", ())), None)


def _read_embeddings(call: Call, dimensions: int, max_inputs: int) -> None:
    given = call.body["input"]
    single = isinstance(given, str) or (given and isinstance(given[0], int))
    call.inputs = [given] if single else list(given)
    call.shapes = [(dimensions, None)] * len(call.inputs)
    kinds = set(map(type, call.inputs))
    if kinds not in ({str}, {list}) or not all(call.inputs):
        raise ValueError("'input' must be non-empty strings or non-empty token arrays.")
    if call.dialect == "gemini-openai":
        if kinds != {str}:
            raise ValueError("'input' must be text.")
        if len(call.inputs) > GEMINI_MAX_INPUTS:
            raise ValueError(f"at most {GEMINI_MAX_INPUTS} requests can be in one batch")
    if len(call.inputs) > max_inputs:
        raise ValueError(f"'input' must have at most {max_inputs} items.")
    call.prompt_tokens = sum(map(tokens_in, call.inputs))


def answer(call: Call) -> Json:
    if call.endpoint == "embeddings":
        return _embeddings(call)
    if call.endpoint == "responses":
        return _response(call)
    if call.endpoint == "responses/input_tokens":
        return {"object": "response.input_tokens", "input_tokens": call.prompt_tokens}
    if call.endpoint == "completions":
        choice = {"text": call.text, "finish_reason": "stop"}
        return _chat(call, "text_completion", choice) | {"usage": _chat_usage(call)}
    if call.endpoint == "images/generations":
        image = {"b64_json": base64.b64encode(_png(call.text)).decode()}
        data = [image | {"revised_prompt": call.text}] * call.choices
        return {"created": int(call.started_at), "data": data}
    message: Json = {"role": "assistant", "content": call.text, "refusal": None}
    if call.tool:
        message |= {"content": None, "tool_calls": [_tool_call(call, call.text)]}
    choice = {"message": message, "finish_reason": "tool_calls" if call.tool else "stop"}
    return _chat(call, "chat.completion", choice) | {"usage": _chat_usage(call)}


def frames(call: Call) -> list[bytes]:
    if call.endpoint == "responses":
        return [
            named_event(kind, {"sequence_number": i} | fields)
            for i, (kind, fields) in enumerate(_response_events(call))
        ]
    pieces = call.pieces()
    deltas: list[Json] = [{"content": piece} for piece in pieces]
    if call.tool:
        parts = [_tool_call(call, pieces[0]), *({"function": {"arguments": p}} for p in pieces[1:])]
        deltas = [{"tool_calls": [{"index": 0} | part]} for part in parts]
    deltas[0]["role"] = "assistant"
    choices: list[Json] = [{"delta": delta, "finish_reason": None} for delta in deltas]
    choices.append({"delta": {}, "finish_reason": "tool_calls" if call.tool else "stop"})
    if call.endpoint == "completions":
        choices = [each | {"text": each.pop("delta").get("content", "")} for each in choices]
    chunks = [_chat(call, "chat.completion.chunk", choice) for choice in choices]
    if (options := call.body.get("stream_options")) and options.get("include_usage"):
        last: Json = chunks[0] | {"choices": [], "usage": _chat_usage(call)}
        chunks = [*(chunk | {"usage": None} for chunk in chunks), last]
    if call.dialect == "azure":
        blank: Json = {"id": "", "object": "", "created": 0, "model": "", "choices": []}
        chunks.insert(0, blank | {"prompt_filter_results": [{"prompt_index": 0}]})
    return [*map(event, chunks), b"data: [DONE]\n\n"]


def listing(models: list[str]) -> Json:
    data = [{"id": name, "object": "model", "created": 0, "owned_by": "sim"} for name in models]
    return {"object": "list", "data": data}


def _chat(call: Call, kind: str, choice: Json) -> Json:
    return {
        "id": f"chatcmpl-{call.id}",
        "object": kind,
        "created": int(call.started_at),
        "model": call.model,
        "choices": [{"index": i} | choice for i in range(call.choices)],
    } | _tier(call)


def _tier(call: Call) -> Json:
    return {"service_tier": "flex"} if call.tier == "flex" else {}


def _cache_usage(call: Call) -> Json:
    written = {"cache_write_tokens": call.written_tokens} if call.written_tokens else {}
    return {"cached_tokens": call.cached_tokens} | written


def _chat_usage(call: Call) -> Json:
    is_cached = call.cached_tokens or call.written_tokens
    return {
        **({"prompt_tokens_details": _cache_usage(call)} if is_cached else {}),
        "prompt_tokens": call.prompt_tokens,
        "completion_tokens": call.completion_tokens,
        "total_tokens": call.total_tokens,
    }


def _tool_call(call: Call, arguments: str) -> Json:
    function = {"name": call.tool, "arguments": arguments}
    return {"id": f"call_{call.id}", "type": "function", "function": function}


def _response(call: Call) -> Json:
    item: Json
    if call.tool:
        item = {"id": f"fc_{call.id}", "type": "function_call", "call_id": f"call_{call.id}"}
        item |= {"name": call.tool, "arguments": call.text}
    else:
        item = {"id": f"msg_{call.id}", "type": "message", "role": "assistant"}
        item["content"] = [{"type": "output_text", "text": call.text, "annotations": []}]
    thought: Json = {"id": f"rs_{call.id}", "type": "reasoning", "summary": []}
    return {
        "id": f"resp_{call.id}",
        "object": "response",
        "created_at": int(call.started_at),
        "model": call.model,
        "status": "completed",
        "error": None,
        "output": [thought] * (call.model == REASONER) + [item | {"status": "completed"}],
        "parallel_tool_calls": True,
        "tool_choice": call.body.get("tool_choice", "auto"),
        "tools": call.body.get("tools", []),
        "metadata": call.body.get("metadata", {}),
        "user": call.body.get("user"),
        **_tier(call),
        "usage": {
            "input_tokens": call.prompt_tokens,
            "input_tokens_details": _cache_usage(call),
            "output_tokens": call.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": call.total_tokens,
        },
    }


def _response_events(call: Call) -> list[tuple[str, Json]]:
    done = _response(call)
    *thoughts, item = done["output"]
    place: Json = {"output_index": len(thoughts)}
    at: Json = {"item_id": item["id"]} | place
    events: list[tuple[str, Json]]
    if call.tool:
        empty: Json = {"arguments": ""}
        kind = "response.function_call_arguments"
        events = [(f"{kind}.delta", at | {"delta": piece}) for piece in call.pieces()]
        events.append((f"{kind}.done", at | {"name": call.tool, "arguments": call.text}))
    else:
        empty = {"content": []}
        part: Json = item["content"][0]
        at["content_index"] = 0
        text_at: Json = at | {"logprobs": []}
        events = [
            ("response.content_part.added", at | {"part": part | {"text": ""}}),
            *(("response.output_text.delta", text_at | {"delta": p}) for p in call.pieces()),
            ("response.output_text.done", text_at | {"text": call.text}),
            ("response.content_part.done", at | {"part": part}),
        ]
    running: Json = {"status": "in_progress"}
    return [
        ("response.created", {"response": done | running | {"output": [], "usage": None}}),
        *(
            (f"response.output_item.{step}", {"output_index": 0, "item": thought})
            for thought in thoughts
            for step in ("added", "done")
        ),
        ("response.output_item.added", place | {"item": item | running | empty}),
        *events,
        ("response.output_item.done", place | {"item": item}),
        ("response.completed", {"response": done}),
    ]


def _embeddings(call: Call) -> Json:
    quirky = call.dialect == "gemini-openai"
    packed = call.body.get("encoding_format") == "base64" and not quirky
    data: list[Json] = [
        {
            "object": "embedding",
            "index": i,
            "embedding": base64.b64encode(vector_for(input, *shape)).decode()
            if packed
            else floats_for(input, *shape),
        }
        for i, (input, shape) in enumerate(zip(call.inputs, call.shapes, strict=True))
    ]
    body: Json = {"object": "list", "model": call.model, "data": data}
    if quirky:
        del data[0]["index"]
    else:
        body["usage"] = {"prompt_tokens": call.prompt_tokens, "total_tokens": call.prompt_tokens}
    return body


def _png(comment: str) -> bytes:
    """One grey pixel, with the answer as a comment so that images can be told apart."""
    chunks = [
        b"IHDR" + struct.pack(">IIB4x", 1, 1, 8),
        b"iTXtComment\0\0\0\0\0" + comment.encode(),
        b"IDAT" + zlib.compress(b"\0\x80"),
        b"IEND",
    ]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) for chunk in chunks
    )
