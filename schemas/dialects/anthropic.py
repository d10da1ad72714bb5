"""Anthropic's Messages API, as spoken by Anthropic and by the servers that copy it."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from email.utils import parsedate_to_datetime
from urllib.parse import quote

import msgspec

from ..bodies.fingerprint import Json
from ..bodies.forms import Part
from ..errors import Fault
from .base import Dialect, HttpRequest, RouteKind, Service
from .endpoint import BodyKind, RouteAddress
from .generation import Contract, Generation, Reading, SchemaRules, Traits
from .lookups import TokenCount
from .passing import Paging, Passed, Runs
from .prompts import Block, blocks_in, blocks_of_turns
from .refusals import (
    HARMLESS_OUTPUT_TOKENS,
    HARMLESS_PROMPT,
    HarmlessRequest,
    RateHeaders,
    RefusalReader,
    number,
)
from .state import Made, Reference, fields_in, host_of, ids_at, miscased, referring
from .values import count_of, error_in, is_zero, obj, objs, text_of, trim

_VERSION_HEADER = "anthropic-version"
_PROMPT_OUTPUT_TOKENS = 4096  # The API needs a cap, and every model takes this one.
_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    504: "timeout_error",
    529: "overloaded_error",
}
_STATUSES = {name: status for status, name in _ERROR_TYPES.items()}

# Tools that cannot act at the provider, by their type without its date. Any other might.
_CALLER_TOOLS = {
    *("custom", "bash", "text_editor", "memory", "wait"),
    *("computer", "computer_toolset", "browser_toolset"),
}
_READING_TOOLS = {
    *("web_search", "web_fetch", "advisor", "tool_search_tool_regex", "tool_search_tool_bm25"),
}
_DATE = re.compile(r"_\d{8}$")
_STATE_FIELDS = {
    "container": "a container",
    "thread": "a conversation",
    "mcp_servers": "a hosted tool that may act",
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
_SCHEMA_RULES = SchemaRules(
    enforced=frozenset(
        {
            *("type", "enum", "const", "properties", "required", "additionalProperties"),
            *("anyOf", "$ref", "items"),
        }
    )
)

_ID_FIELDS = {
    *("file_id", "file_ids", "previous_message_id", "scope_id", "container_id", "tunnel_id"),
    *("agent_id", "environment_id", "memory_store_id", "user_profile_id", "vault_ids"),
}
_CALLERS_DATA = {"input", "input_schema", "input_examples", "schema", "metadata"}
# An MCP server on one of these is reached through a tunnel of the account's.
_TUNNEL_HOSTS = (".anthropic.com", ".claude.com", ".claude.ai")
_is_miscased = miscased({*_ID_FIELDS, "container", "id", "skills", "type", "mcp_servers", "url"})
_message_ids = ids_at("id", "container.id", "message.id", "message.container.id")
_late_ids = ids_at("delta.container.id")
_written_files = ids_at("content.content.file_id", lasting=True)


def _tool_kind(tool: Json) -> str:
    kind = tool.get("type") or "custom"
    return _DATE.sub("", text_of(kind))


def _tools(body: Json) -> list[Json]:
    """Those in `tools`, and those that a message adds."""
    found = objs(body.get("tools"))
    for message in objs(body.get("messages")):
        for holder in (message, *objs(message.get("content"))):
            for name in ("tools", "tool"):
                for tool in objs(holder.get(name)):
                    found += objs(tool.get("definition", tool))
    return [tool for tool in found if not _tool_kind(tool).endswith("_reference")]


def _output_schema(body: Json) -> Json:
    wanted = obj(body.get("output_config")).get("format") or body.get("output_format")
    return obj(obj(wanted).get("schema"))


def _as_accepted(schema: Json) -> Json:
    """Anthropic refuses an open object, or a keyword that it cannot enforce. Its SDKs move those
    keywords into the description, so that the model may still follow them."""
    known = _SCHEMA_RULES.enforced | {"$defs", "title", "description"}
    accepted = {keyword: value for keyword, value in schema.items() if keyword in known}
    if others := {keyword: value for keyword, value in schema.items() if keyword not in known}:
        accepted["description"] = f"{text_of(schema.get('description'))} {others}".strip()
    for keyword in {"properties", "$defs"}.intersection(schema):
        accepted[keyword] = {n: _as_accepted(obj(own)) for n, own in obj(schema[keyword]).items()}
    if "items" in schema:
        accepted["items"] = _as_accepted(obj(schema["items"]))
    if "anyOf" in schema:
        accepted["anyOf"] = [_as_accepted(each) for each in objs(schema["anyOf"])]
    return accepted | ({"additionalProperties": False} if "properties" in schema else {})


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
        tools, choice = _tools(body), obj(body.get("tool_choice")).get("type")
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
            kind = _tool_kind(tool)
            if kind in _READING_TOOLS:
                traits.tools.append(kind)
            elif kind not in _CALLER_TOOLS:
                traits.changes_state = "a hosted tool that may act"
            elif not forced and choice != "none":
                traits.tools.append(text_of(tool.get("name")) or kind)
        return traits

    def trim_prompts(self, body: Json) -> None:
        turns = [each for each in objs(body.get("messages")) if each.get("role") != "assistant"]
        for holder, name in [(body, "system"), *((each, "content") for each in turns)]:
            trim(holder, name)
            # Whitespace between two blocks is inside the text, so only a lone block is trimmed.
            if len(blocks := objs(holder.get(name))) == 1:
                trim(blocks[0], "text")

    def with_schema(self, body: Json, schema: Json) -> Json:
        wanted = {"type": "json_schema", "schema": _as_accepted(schema)}
        return body | {"output_config": obj(body.get("output_config")) | {"format": wanted}}

    def contract(self, body: Json) -> Contract:
        schema = _output_schema(body)
        tools = {text_of(tool.get("name")): tool for tool in _tools(body)}
        return Contract(
            json=bool(schema),
            schema=schema or None,
            tools={name: obj(tool.get("input_schema")) or None for name, tool in tools.items()},
            strict=True,
            strict_tools={name for name, tool in tools.items() if tool.get("strict") is True},
            rules=_SCHEMA_RULES,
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
        hosted = any(_tool_kind(tool) not in _CALLER_TOOLS for tool in _tools(body))
        return hosted or not body.keys().isdisjoint(("thread", "diagnostics", "container"))

    def made(self, data: Json) -> Iterator[Made]:
        yield from _message_ids(data)
        yield from _late_ids(data)
        for block in _blocks(data):
            if text_of(block.get("type")).endswith("code_execution_tool_result"):
                yield from _written_files(block)


def _may_act(server_call: Json) -> bool:
    return text_of(server_call.get("name")) not in _READING_TOOLS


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


def _batch_requests(fields: Json, parts: list[Part]) -> list[Json]:
    return [obj(request.get("params")) for request in objs(fields.get("requests"))]


def _link_results(batch: Json) -> None:
    """The SDK would take its key to the provider's address. A bare path leads it back here."""
    if batch.get("results_url"):
        batch["results_url"] = f"{_BATCHES}/{batch.get('id')}/results"


_BATCHES = "/v1/messages/batches"
_BY_ID = Paging(after="after_id", before="before_id")
_BY_TOKEN = _BY_ID._replace(token_field="next_page", token_parameter="page")
_PASSED = (
    Passed("POST", "/v1/files", body_kind=BodyKind.FORM, makes=ids_at("id", lasting=True)),
    Passed("GET", "/v1/files", lists=_BY_TOKEN),
    Passed("GET DELETE", "/v1/files/{id}"),
    Passed("GET", "/v1/files/{id}/content"),
    Passed(
        "POST",
        _BATCHES,
        runs=Runs.BATCH,
        makes=ids_at("id"),
        requests_in=_batch_requests,
        relink=_link_results,
    ),
    Passed("GET", _BATCHES, lists=_BY_ID, relink=_link_results),
    Passed("GET DELETE", _BATCHES + "/{id}", relink=_link_results),
    Passed("POST", _BATCHES + "/{id}/cancel", relink=_link_results),
    Passed("GET", _BATCHES + "/{id}/results"),
)


class AnthropicRefusals(RefusalReader):
    rate_headers = tuple(
        RateHeaders(
            unit=unit,
            limit=f"anthropic-ratelimit-{unit}-limit",
            remaining=f"anthropic-ratelimit-{unit}-remaining",
        )
        for unit in ("requests", "tokens")
    )

    def status_of(self, error: Json) -> int | None:
        return _STATUSES.get(text_of(error.get("type")))

    def quota_is_spent(self, error: Json) -> bool:
        return obj(error.get("details")).get("error_code") == "enforced_spend_limit_reached"

    def harmless_request(self, *, path: str, refused: Json) -> HarmlessRequest | None:
        messages = [{"role": "user", "content": HARMLESS_PROMPT}]
        cap = {"max_tokens": HARMLESS_OUTPUT_TOKENS} if path == Messages.path else {}
        body = {"model": refused.get("model"), "messages": messages, **cap}
        return HarmlessRequest(path=path, body=body)

    def resets_s(self, headers: Mapping[str, str]) -> list[float]:
        waits_s: list[float] = []
        for unit in ("requests", "tokens", "input-tokens", "output-tokens"):
            if number(headers.get(f"anthropic-ratelimit-{unit}-remaining")) == 0:
                # Both times are by the provider's clock.
                with suppress(KeyError, TypeError, ValueError, OverflowError):
                    reset = datetime.fromisoformat(headers[f"anthropic-ratelimit-{unit}-reset"])
                    wait = reset - parsedate_to_datetime(headers["date"])
                    waits_s.append(max(0, wait.total_seconds()))
        return waits_s


class Anthropic(Dialect):
    name = "anthropic"
    kinds = (RouteKind(name="anthropic"),)
    endpoints = (Messages(), CountTokens())
    passed = _PASSED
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

    def references(self, body: Json) -> Iterator[Reference]:
        for name, value in fields_in(body, opaque=_CALLERS_DATA):
            if name in _ID_FIELDS:
                yield from referring(name, value)
            elif _is_miscased(name):
                yield Reference(field=name)
            elif name == "container":
                yield from referring(name, obj(value).get("id") if obj(value) else value or None)
            elif name == "skills":
                for skill in objs(value):
                    if skill.get("type") != "anthropic":  # Those are public.
                        yield Reference(field="a custom skill")
            elif name == "mcp_servers":
                for server in objs(value):
                    host = host_of(text_of(server.get("url")))
                    if not host or f".{host}".endswith(_TUNNEL_HOSTS):
                        yield Reference(field="an MCP tunnel")

    def is_service_path(self, path: str) -> bool:
        return not path.strip("/")  # Under /v1 the same host also has a copy of OpenAI's API.

    def address(self, route: RouteAddress, path: str, model: str, stream: bool) -> str:
        return route.base_url.rstrip("/") + path

    def credentials(self, route: RouteAddress, key: str) -> dict[str, str]:
        # The current SDK sends the second and older ones the first, and so servers read either.
        return {"x-api-key": key, "authorization": f"Bearer {key}"}

    def error(self, fault: Fault) -> Json:
        status = fault.http_status
        kind = _ERROR_TYPES.get(status) or _ERROR_TYPES[400 if status < 500 else 500]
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
