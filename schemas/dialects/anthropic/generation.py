"""Anthropic's messages, and counting their tokens."""

from __future__ import annotations

import json
from collections.abc import Iterator

from ...bodies.fingerprint import Json
from ..generation import ACTING_TOOL, Contract, Generation, Reading, Traits
from ..lookups import TokenCount
from ..prompts import Block, blocks_in, blocks_of_turns
from ..state import Made, ids_at
from ..values import count_of, is_zero, obj, objs, text_of, trim_content
from .strict import SCHEMA_RULES, as_accepted
from .tools import CALLER_TOOLS, READING_TOOLS, kind_of, tools_in

_STATE_FIELDS = {
    "container": "a container",
    "thread": "a conversation",
    "mcp_servers": ACTING_TOOL,
    "fallback_credit_token": "a credit that can be spent once",
}
# Fields that are known to fetch nothing, or whose tools are looked at one by one.
_KNOWN_FIELDS = {
    *("model", "messages", "system", "max_tokens", "stop_sequences", "stream", "metadata"),
    *("temperature", "top_p", "top_k", "thinking", "output_config", "output_format", "tools"),
    *("tool_choice", "cache_control", "service_tier", "speed", "inference_geo", "diagnostics"),
    *("context_management", "compaction", "server_timeout_minutes", "billing_policy"),
}
_CLEAN_STOPS = ("end_turn", "stop_sequence", "tool_use")
_MARKABLE = ("text", "image", "document", "tool_use", "tool_result")
_STEPS = ("thinking", "redacted_thinking", "compaction", "server_tool_use")
_message_ids = ids_at("id", "container.id", "message.id", "message.container.id")
_late_ids = ids_at("delta.container.id")
_written_files = ids_at("content.content.file_id", lasting=True)


def _output_schema(body: Json) -> Json:
    wanted = obj(body.get("output_config")).get("format") or body.get("output_format")
    return obj(obj(wanted).get("schema"))


def _blocks(data: Json) -> list[Json]:
    """The content blocks in a whole message, or the one that an event begins."""
    return objs(data.get("content") or data.get("content_block"))


class Messages(Generation):
    gen_ai_operation = "chat"
    path = "/v1/messages"
    cache_settings = ("speed", "thinking", "output_config", "tool_choice")
    marker_words = (b'"cache_control"',)

    def blocks(self, body: Json) -> list[Block]:
        tools = objs(body.get("tools")) if isinstance(body.get("tools"), list) else []
        # Only the last tool takes a marker, and only if it is one of the caller's own.
        is_plain = tools and "input_schema" in tools[-1] and not tools[-1].get("defer_loading")
        return [
            Block("tools", tools, body if is_plain else None, "tools", place=-1),
            *blocks_in(body, "system", role="system", markable=_MARKABLE),
            *blocks_of_turns(body.get("messages"), roles=("user", "assistant"), markable=_MARKABLE),
        ]

    def caches_at_markers(self, model: str) -> bool:
        return True

    def mark(self, block: Block) -> None:
        block.mark({"cache_control": {"type": "ephemeral"}}, "text")

    def traits(self, body: Json) -> Traits:
        tools, choice = tools_in(body), obj(body.get("tool_choice")).get("type")
        forced = choice == "tool" or (choice == "any" and len(tools) == 1)
        traits = Traits(
            # The current version refuses a temperature, so only an older one can ask for 0.
            sampled=not is_zero(body.get("temperature")),
            has_schema=forced or bool(_output_schema(body)),
            changes_state=next((why for name, why in _STATE_FIELDS.items() if body.get(name)), ""),
            max_output_tokens=count_of(body.get("max_tokens")),
            unknown_fields=[
                name for name in body if name not in _KNOWN_FIELDS and body[name] is not None
            ],
        )
        for tool in tools:
            kind = kind_of(tool)
            if kind in READING_TOOLS:
                traits.tools.append(kind)
            elif kind not in CALLER_TOOLS:
                traits.changes_state = ACTING_TOOL
            elif not forced and choice != "none":
                traits.tools.append(text_of(tool.get("name")) or kind)
        return traits

    def trim_prompts(self, body: Json) -> None:
        trim_content(body, "system")
        for turn in objs(body.get("messages")):
            if turn.get("role") != "assistant":
                trim_content(turn, "content")

    def with_schema(self, body: Json, schema: Json) -> Json:
        wanted = {"type": "json_schema", "schema": as_accepted(schema)}
        return body | {"output_config": obj(body.get("output_config")) | {"format": wanted}}

    def contract(self, body: Json) -> Contract:
        schema = _output_schema(body)
        tools = {text_of(tool.get("name")): tool for tool in tools_in(body)}
        return Contract(
            json=bool(schema),
            schema=schema or None,
            tools={name: obj(tool.get("input_schema")) or None for name, tool in tools.items()},
            strict=True,
            strict_tools={name for name, tool in tools.items() if tool.get("strict") is True},
            rules=SCHEMA_RULES,
        )

    def read(self, reading: Reading, data: Json, streamed: bool) -> None:
        kind, index = data.get("type"), count_of(data.get("index"))
        delta = obj(data.get("delta"))
        _add_usage(reading, obj(data.get("usage") or obj(data.get("message")).get("usage")))
        for place, block in enumerate(_blocks(data), index):
            _add_block(reading, place, block, streamed)
        call = reading.calls.get((0, index))
        if delta.get("type") == "text_delta":
            reading.texts[0] = reading.texts.get(0, "") + text_of(delta.get("text"))
        elif call and kind == "content_block_delta":
            call[1] += text_of(delta.get("partial_json"))
        elif call and kind == "content_block_stop":
            call[1] = call[1] or "{}"  # A call with no arguments has no fragments.
        reason = (delta if streamed else data).get("stop_reason")
        if reason or not streamed:
            reading.cut |= reason not in _CLEAN_STOPS
            reading.closing = True
        reading.ended |= reading.closing and (not streamed or kind == "message_stop")

    def ran_a_tool(self, data: Json) -> bool:
        return any(
            block.get("type") == "mcp_tool_use"
            or (block.get("type") == "server_tool_use" and _may_act(block))
            for block in _blocks(data)
        )

    def may_make_ids(self, body: Json) -> bool:
        hosted = any(kind_of(tool) not in CALLER_TOOLS for tool in tools_in(body))
        return hosted or not body.keys().isdisjoint(("thread", "diagnostics", "container"))

    def made(self, data: Json) -> Iterator[Made]:
        yield from _message_ids(data)
        yield from _late_ids(data)
        for block in _blocks(data):
            if text_of(block.get("type")).endswith("code_execution_tool_result"):
                yield from _written_files(block)


def _may_act(server_call: Json) -> bool:
    return text_of(server_call.get("name")) not in READING_TOOLS


def _add_usage(reading: Reading, usage: Json) -> None:
    """A stream gives running totals, and may leave out those that have not changed."""
    parts = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")
    reading.tokens_in = max(reading.tokens_in, sum(count_of(usage.get(name)) for name in parts))
    reading.tokens_out = max(reading.tokens_out, count_of(usage.get("output_tokens")))
    for_an_hour = obj(usage.get("cache_creation")).get("ephemeral_1h_input_tokens")
    reading.tokens_written = count_of(usage.get(parts[1])) or reading.tokens_written
    reading.tokens_cached = count_of(usage.get(parts[2])) or reading.tokens_cached
    reading.tokens_written_1h = count_of(for_an_hour) or reading.tokens_written_1h


def _add_block(reading: Reading, index: int, block: Json, streamed: bool) -> None:
    kind = text_of(block.get("type"))
    if kind == "text":
        reading.texts[0] = reading.texts.get(0, "") + text_of(block.get("text"))
    elif kind == "tool_use":
        given = block.get("input")
        arguments = "" if streamed and not given else json.dumps(given, ensure_ascii=False)
        reading.calls[0, index] = [text_of(block.get("name")), arguments]
        reading.filled.add(0)
    else:
        reading.unread |= kind not in _STEPS and not kind.endswith("_tool_result")


class CountTokens(TokenCount):
    path = "/v1/messages/count_tokens"
