"""OpenAI's chat completions, Responses and image generation."""

from __future__ import annotations

from abc import abstractmethod
from typing import ClassVar

from ...bodies.fingerprint import Json
from ..generation import Contract, Generation, Reading, Traits
from ..values import count_of, descend, is_zero, obj, objs, text_of, trim
from . import tools as declared

_STORED_ID_FIELDS = (
    *("file_id", "file_ids", "vector_store_ids", "container_id", "skill_id"),
    *("comparison_response_id", "cached_content", "cachedContent", "approval_request_id"),
)
# `extra_body` is where Gemini's OpenAI-compatible endpoint takes its own fields.
_FIELDS_THAT_MAY_REFER = ("messages", "input", "prompt_cache_options", "extra_body")


def _trim_messages(messages: object) -> None:
    for message in objs(messages):
        if message.get("role") in ("system", "developer", "user"):
            trim(message, "content")
            # Whitespace between two parts is inside the text, so only a lone part is trimmed.
            parts = objs(message.get("content"))
            if len(parts) == 1:
                trim(parts[0], "text")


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

    turns: ClassVar[str]  # The field that holds the conversation.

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
        members = declared.members(tools)
        if any(map(declared.may_act, tools + members)):
            traits.changes_state = "a hosted tool that may act"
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
                text_of(tool.get("name")): None for tool in added + declared.members(listed + added)
            },
        )

    def references(self, body: Json) -> str:
        for name in ("previous_response_id", "conversation", "prompt"):
            if body.get(name):
                return name
        hosted = [tool for tool in objs(body.get("tools")) if tool.get("type") != "function"]
        for node in descend([hosted, *map(body.get, _FIELDS_THAT_MAY_REFER)]):
            for name in _STORED_ID_FIELDS:
                if node.get(name):
                    return name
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


class Chat(_Conversation):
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
        """Add a message's tool calls, or the fragments of them that a stream's event has."""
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


class Responses(_Conversation):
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
            elif kind.startswith(declared.CALLER_TOOLS) and kind.endswith("_call"):
                reading.other_calls = True
            elif kind == "message":
                parts = objs(item.get("content"))
                reading.cut |= any(part.get("type") == "refusal" for part in parts)
                # Earlier messages are commentary; the last is the answer.
                reading.texts[0] = "".join(text_of(part.get("text")) for part in parts)


class Images(_OpenAIGeneration):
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
