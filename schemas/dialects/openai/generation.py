"""OpenAI's chat and legacy completions, Responses and image generation."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable
from typing import ClassVar

from ...bodies.fingerprint import Json
from ..generation import ACTING_TOOL, Contract, Generation, Reading, SchemaRules, Traits
from ..prompts import Block, blocks_in, blocks_of_turns
from ..state import Made, ids_at
from ..values import count_of, is_zero, obj, objs, text_of, trim, trim_content
from . import discounts, live_data, state, strict
from . import tools as declared

# The last four are those of servers that host other makers' models.
_CLEAN_FINISHES = (
    *("stop", "tool_calls", "function_call"),
    *("eos", "eos_token", "end_turn", "stop_sequence"),
)
_COMPLETION_FIELDS = ("prompt", "suffix", "echo", "best_of")
_chat_ids = ids_at("id", "choices.message.audio.id", "choices.delta.audio.id")
_STRICT_MODE = SchemaRules(
    enforced=frozenset(
        {
            *("type", "enum", "const", "properties", "required", "additionalProperties", "anyOf"),
            *("$ref", "items", "prefixItems", "minItems", "maxItems", "pattern"),
            *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
        }
    )
)


def _trim_messages(messages: object) -> None:
    for message in objs(messages):
        if message.get("role") in ("system", "developer", "user"):
            trim_content(message, "content")


class _OpenAIGeneration(Generation):
    def ran_a_tool(self, data: Json) -> bool:
        if "choices" in data:
            return any(map(_choice_ran_a_tool, objs(data["choices"])))
        items = data.get("item") or data.get("output") or obj(data.get("response")).get("output")
        return any(map(declared.is_call_that_may_act, objs(items)))


def _choice_ran_a_tool(choice: Json) -> bool:
    # Groq's field. Chat completions have no standard one.
    return bool(obj(choice.get("delta") or choice.get("message")).get("executed_tools"))


class _Conversation(_OpenAIGeneration):
    """What chat completions and Responses have in common."""

    gen_ai_operation = "chat"
    turns: ClassVar[str]  # The field that holds the conversation.
    text_type: ClassVar[str]  # Of a block of text in a turn.
    cache_settings = discounts.CACHE_SETTINGS
    marker_words = (b'"prompt_cache_breakpoint"', b'"prompt_cache_options"', b'"cache_control"')
    tier_fields = ("service_tier",)
    usual_tier = "default"
    in_batches = True

    def blocks(self, body: Json) -> list[Block]:
        turns, roles = body.get(self.turns), ("system", "developer", "user", "tool")
        return [
            Block("tools", body.get("tools")),
            Block("instructions", body.get("instructions")),
            Block("user", turns if isinstance(turns, str) else None),
            *blocks_of_turns(turns, roles=roles, markable=(self.text_type,)),
        ]

    def caches_at_markers(self, model: str) -> bool:
        return bool(discounts.CACHES_AT_MARKERS.search(model))

    def mark(self, block: Block) -> None:
        block.mark(discounts.MARKER, self.text_type)

    @abstractmethod
    def output_format(self, body: Json) -> Json:
        """The format that the request asks for, as a flat `{type, schema}`."""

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
        added = declared.added(body.get(self.turns))
        if added or "tools" in body or "functions" in body:
            self._add_tools(traits, body, declared.listed(body) + added)
        searches = live_data.searches(body)
        traits.tools += searches.values()
        traits.unknown_fields = [
            name for name in live_data.unknown_fields(body) if name not in searches
        ]
        return traits

    def _add_tools(self, traits: Traits, body: Json, tools: list[Json]) -> None:
        choice = body.get("tool_choice", body.get("function_call"))
        only_function = len(tools) == 1 and tools[0].get("type") == "function"
        named = obj(choice).get("type", "function") == "function" and isinstance(choice, dict)
        forced = named or (choice == "required" and only_function)
        traits.has_schema |= forced
        members = declared.members(tools)
        if any(map(declared.may_act, tools + members)):
            traits.changes_state = ACTING_TOOL
        for tool in tools + members:
            kind = text_of(tool.get("type"))
            if kind.startswith(declared.READING_TOOLS):
                traits.tools.append("web_search" if kind.startswith("web_search") else kind)
        if not forced and choice != "none":
            # A namespace's name stands for its functions.
            for tool in tools:
                kind = text_of(tool.get("type"))
                if kind.startswith(declared.CALLER_TOOLS):
                    traits.tools.append(text_of(tool.get("name")) or kind)

    def contract(self, body: Json) -> Contract:
        wanted = self.output_format(body)
        listed, added = declared.listed(body), declared.added(body.get(self.turns))
        functions = {
            text_of(tool.get("name")): tool for tool in listed if tool.get("type") == "function"
        }
        # Namespaces and later items may reuse a name, so it does not say which schema applies.
        for tool in added + declared.members(listed + added):
            functions[text_of(tool.get("name"))] = {}
        kind = wanted.get("type")
        return Contract(
            json=kind in ("json_object", "json_schema"),
            schema=obj(wanted.get("schema")) or None,
            tools={name: obj(tool.get("parameters")) or None for name, tool in functions.items()},
            strict=wanted.get("strict") is True
            or (kind == "json_object" and "schema" not in wanted),
            strict_tools={name for name, tool in functions.items() if tool.get("strict") is True},
            rules=_STRICT_MODE,
        )


def _seeded(body: Json) -> bool:
    # llama.cpp and others take -1 to mean a random seed.
    seed = body.get("seed")
    return type(seed) is int and seed != -1


def _add_usage(reading: Reading, data: Json) -> None:
    if tier := data.get("service_tier"):
        reading.tier = text_of(tier) or reading.tier
    if "usage" in data and (usage := obj(data["usage"])):
        details = obj(usage.get("prompt_tokens_details") or usage.get("input_tokens_details"))
        reading.tokens_written = count_of(details.get("cache_write_tokens"))
        reading.tokens_cached = count_of(
            details.get("cached_tokens")
            or usage.get("prompt_cache_hit_tokens")  # DeepSeek's.
            or obj(data.get("timings")).get("cache_n")  # llama.cpp's.
        )
        reading.tokens_in = count_of(usage.get("prompt_tokens") or usage.get("input_tokens"))
        reading.tokens_out = count_of(usage.get("completion_tokens") or usage.get("output_tokens"))


def _text_in(content: object, reading: Reading) -> str:
    """A message's text, which may be a list of parts. The model's thinking is left out."""
    if isinstance(content, str) or content is None:
        return content or ""
    parts, text = objs(content), ""
    reading.unread |= bool(content) and not parts
    for part in parts:
        kind = part.get("type", "text")
        if kind in ("text", "output_text") and isinstance(part.get("text"), str):
            text += part["text"]
        elif kind == "refusal":
            reading.cut = True
        elif kind not in ("thinking", "reasoning"):
            reading.unread = True
    return text


def _arguments_in(call: Json, reading: Reading) -> str:
    arguments = call.get("arguments")
    reading.unread |= not isinstance(arguments, str | None)
    return text_of(arguments)


class Chat(_Conversation):
    path = "/v1/chat/completions"
    turns = "messages"
    text_type = "text"

    def shows_work(self, event: Json) -> bool:
        # The first event may hold only the role, or Azure's verdict on the prompt.
        return any(
            value
            for choice in objs(event.get("choices"))
            for name, value in self.message_of(choice, streamed=True).items()
            if name != "role"
        )

    def output_format(self, body: Json) -> Json:
        wanted = obj(body.get("response_format"))
        return obj(wanted.get("json_schema")) | wanted

    def with_schema(self, body: Json, schema: Json) -> Json:
        return body | {"response_format": strict.response_format(schema)}

    def trim_prompts(self, body: Json) -> None:
        _trim_messages(body.get("messages"))

    def may_make_ids(self, body: Json) -> bool:
        return bool(body.get("store") or body.get("audio"))

    def made(self, data: Json) -> Iterable[Made]:
        return _chat_ids(data)

    def message_of(self, choice: Json, streamed: bool) -> Json:
        return obj(choice.get("delta" if streamed else "message"))

    def read(self, reading: Reading, data: Json, streamed: bool) -> None:
        _add_usage(reading, data)
        choices = objs(data.get("choices"))
        for choice in choices:
            index = count_of(choice.get("index"))
            message = self.message_of(choice, streamed)
            if index not in reading.texts:
                reading.open_choices.add(index)
            text = _text_in(message.get("content"), reading)
            reading.texts[index] = reading.texts.get(index, "") + text
            if message.get("audio") or message.get("images"):
                reading.filled.add(index)
            reading.live |= live_data.cites_sources(message)
            if "tool_calls" in message or "function_call" in message:
                self._add_calls(reading, index, message)
            reason = choice.get("finish_reason")
            if reason or not streamed:
                reading.open_choices.discard(index)
                reading.cut |= reason not in _CLEAN_FINISHES
            reading.failed |= reason == "error"
            reading.cut |= bool(message.get("refusal"))
        reading.live |= live_data.cites_sources(data)
        reading.ended = bool(reading.texts) and not reading.open_choices
        reading.closing |= reading.ended

    def _add_calls(self, reading: Reading, choice: int, message: Json) -> None:
        """Add a message's tool calls, or the fragments of them that a stream's event has."""
        legacy = [{"index": 0, "function": call} for call in objs(message.get("function_call"))]
        for call in objs(message.get("tool_calls")) + legacy:
            reading.filled.add(choice)
            reading.other_calls |= bool(call.get("custom"))
            reading.unread |= call.get("type") not in ("function", "custom", "", None)
            if function := obj(call.get("function")):
                name, index = text_of(function.get("name")), call.get("index")
                slot, call_id = (choice, count_of(index)), text_of(call.get("id"))
                number, known_id = reading.last_calls.get(slot, (None, ""))
                # Google leaves out the index or repeats it, so a name may also start a new call.
                if number is None or (name and (index is None or call_id not in ("", known_id))):
                    number = len(reading.calls)
                    reading.last_calls[slot] = number, call_id
                known = reading.calls.setdefault((choice, number), [name, ""])
                known[1] += _arguments_in(function, reading)


class Completions(Chat):
    path = "/v1/completions"
    gen_ai_operation = "text_completion"
    tier_fields = ()

    def blocks(self, body: Json) -> list[Block]:
        return list(blocks_in(body, "prompt", role="user", markable=()))

    def traits(self, body: Json) -> Traits:
        traits = super().traits(body)
        unknown = traits.unknown_fields
        traits.unknown_fields = [name for name in unknown if name not in _COMPLETION_FIELDS]
        return traits

    def trim_prompts(self, body: Json) -> None:
        return None  # The model goes on from the prompt's last character, be it a space.

    def message_of(self, choice: Json, streamed: bool) -> Json:
        return {"content": choice.get("text")}


class Responses(_Conversation):
    path = "/v1/responses"
    turns = "input"
    text_type = "input_text"

    def shows_work(self, event: Json) -> bool:
        waiting = ("response.created", "response.queued", "response.in_progress")
        return event.get("type") not in waiting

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

    def may_make_ids(self, body: Json) -> bool:
        return True

    def made(self, data: Json) -> Iterable[Made]:
        return state.made_by_response(data)

    def read(self, reading: Reading, data: Json, streamed: bool) -> None:
        if streamed:
            kind = data.get("type")
            reading.failed |= kind == "error"
            if kind not in ("response.completed", "response.incomplete", "response.failed"):
                return
            data = obj(data.get("response"))
        status = data.get("status")
        reading.ended = reading.closing = True
        reading.failed |= status == "failed"
        reading.cut |= status != "completed"
        _add_usage(reading, data)
        for index, item in enumerate(objs(data.get("output"))):
            kind = text_of(item.get("type"))
            if kind == "function_call":
                reading.calls[0, index] = [text_of(item.get("name")), _arguments_in(item, reading)]
                reading.filled.add(0)
            elif kind.startswith(declared.CALLER_TOOLS) and kind.endswith("_call"):
                reading.other_calls = True
                reading.filled.add(0)
            elif kind == "message":
                reading.cut |= item.get("status") not in ("completed", None)
                # Earlier messages are commentary; the last is the answer.
                reading.texts[0] = _text_in(item.get("content"), reading)
            elif not declared.only_informs(item):
                reading.unread = True


class Images(_OpenAIGeneration):
    path = "/v1/images/generations"

    def traits(self, body: Json) -> Traits:
        return Traits(sampled=not _seeded(body))

    def trim_prompts(self, body: Json) -> None:
        trim(body, "prompt")

    def contract(self, body: Json) -> Contract:
        return Contract()

    def read(self, reading: Reading, data: Json, streamed: bool) -> None:
        _add_usage(reading, data)
        done = text_of(data.get("type")).endswith(".completed") if streamed else "data" in data
        reading.ended = reading.closing = reading.ended or done
        images = [data] if streamed else objs(data.get("data"))
        if done and images and all(each.get("b64_json") or each.get("url") for each in images):
            reading.images += len(images)
            reading.filled.add(0)
