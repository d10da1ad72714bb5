"""generateContent, its streamed form, and countTokens."""

from __future__ import annotations

import json
from typing import cast

from ...bodies.fingerprint import Json
from ..generation import ACTING_TOOL, Contract, Generation, Reading, SchemaRules, Traits
from ..lookups import TokenCount
from ..prompts import Block
from ..values import count_of, is_zero, obj, objs, text_of, trim
from .fields import camel, check_fields, field

_READING_TOOLS = {"googleSearch", "googleSearchRetrieval", "googleMaps", "urlContext", "fileSearch"}
# Fields that are known to fetch nothing, or whose tools are looked at one by one.
_KNOWN_FIELDS = {
    *("model", "contents", "tools", "store", "labels", "systemInstruction", "system_instruction"),
    *("generationConfig", "generation_config", "safetySettings", "safety_settings"),
    *("toolConfig", "tool_config", "cachedContent", "cached_content", "serviceTier"),
    *("service_tier", "continuationToken", "continuation_token", "cacheControl", "cache_control"),
}
_KNOWN_PARTS = {"text", "thought", "thoughtSignature"}
# Gemini accepts other keywords, and ignores them.
_SCHEMA_RULES = SchemaRules(
    enforced=frozenset(
        {
            *("type", "enum", "properties", "required", "additionalProperties", "anyOf", "$ref"),
            *("items", "prefixItems", "minItems", "maxItems", "minimum", "maximum"),
        }
    ),
    one_of_is_any_of=True,
)


def _functions(body: Json) -> list[Json]:
    tools = objs(body.get("tools"))
    return [each for tool in tools for each in objs(field(tool, "functionDeclarations"))]


def _schema(holder: Json, as_json: str, as_openapi: str) -> Json | None:
    return obj(field(holder, as_json) or _from_openapi(field(holder, as_openapi))) or None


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
    if choices := objs(field(given, "anyOf")):
        schema["anyOf"] = [_from_openapi(each) for each in choices]
    return {"anyOf": [schema, {"type": "null"}]} if given.get("nullable") else schema


class CountTokens(TokenCount):
    path = "countTokens"


class Generate(Generation):
    gen_ai_operation = "generate_content"
    path = "generateContent"
    cache_settings = ("cachedContent", "cached_content", "toolConfig", "tool_config")
    tier_fields = ("serviceTier", "service_tier")

    def blocks(self, body: Json) -> list[Block]:
        blocks = [
            Block("tools", body.get("tools")),
            Block("system", field(body, "systemInstruction")),
        ]
        return blocks + [Block("turn", each) for each in objs(body.get("contents"))]

    def traits(self, body: Json) -> Traits:
        config = obj(field(body, "generationConfig"))
        traits = Traits(
            sampled=not is_zero(config.get("temperature")) and type(config.get("seed")) is not int,
            has_schema=field(config, "responseMimeType") == "application/json",
            max_output_tokens=count_of(field(config, "maxOutputTokens")),
            unknown_fields=[name for name in body if name not in _KNOWN_FIELDS],
        )
        if tools := objs(body.get("tools")):
            check_fields(tools)
        for tool in tools:
            for kind in (camel(name) for name, value in tool.items() if value is not None):
                if kind in _READING_TOOLS or kind == "computerUse":
                    traits.tools.append(kind)
                elif kind != "functionDeclarations":
                    traits.changes_state = ACTING_TOOL
        calling = obj(field(obj(field(body, "toolConfig")), "functionCallingConfig"))
        mode = text_of(calling.get("mode")).upper()
        names = [text_of(function.get("name")) for function in _functions(body)]
        allowed = field(calling, "allowedFunctionNames") or names
        if mode == "ANY" and isinstance(allowed, list) and len(cast(list[str], allowed)) == 1:
            traits.has_schema = True
        elif mode != "NONE":
            traits.tools += names
        return traits

    def trim_prompts(self, body: Json) -> None:
        for content in objs(body.get("contents")) + objs(field(body, "systemInstruction")):
            parts = objs(content.get("parts"))
            if content.get("role") != "model" and len(parts) == 1:
                trim(parts[0], "text")

    def with_schema(self, body: Json, schema: Json) -> Json:
        wanted = {"responseMimeType": "application/json", "responseJsonSchema": schema}
        return body | {"generationConfig": obj(field(body, "generationConfig")) | wanted}

    def contract(self, body: Json) -> Contract:
        config = obj(field(body, "generationConfig"))
        return Contract(
            json=field(config, "responseMimeType") == "application/json",
            schema=_schema(config, "responseJsonSchema", "responseSchema"),
            tools={
                text_of(each.get("name")): _schema(each, "parametersJsonSchema", "parameters")
                for each in _functions(body)
            },
            strict=True,
            rules=_SCHEMA_RULES,
        )

    def read(self, reading: Reading, data: Json, streamed: bool) -> None:
        if usage := obj(data.get("usageMetadata")):
            reading.tokens_in = count_of(usage.get("promptTokenCount"))
            reading.tokens_cached = count_of(usage.get("cachedContentTokenCount"))
            reading.tier = text_of(usage.get("serviceTier")).lower()
            reading.tokens_out = max(0, count_of(usage.get("totalTokenCount")) - reading.tokens_in)
        for candidate in objs(data.get("candidates")):
            index = count_of(candidate.get("index"))
            if index not in reading.texts:
                reading.open_choices.add(index)
                reading.texts[index] = ""
            for part in objs(obj(candidate.get("content")).get("parts")):
                if call := obj(part.get("functionCall")):
                    arguments = json.dumps(
                        call.get("args", {}), ensure_ascii=False, separators=(",", ":")
                    )
                    name = text_of(call.get("name"))
                    reading.calls[index, len(reading.calls)] = [name, arguments]
                    reading.filled.add(index)
                elif part.get("thought"):
                    continue
                elif part.get("inlineData") or part.get("fileData"):
                    reading.filled.add(index)
                else:
                    reading.unread |= "text" not in part and not _KNOWN_PARTS.issuperset(part)
                    reading.texts[index] += text_of(part.get("text"))
            reason = candidate.get("finishReason")
            if reason or not streamed:
                reading.open_choices.discard(index)
                reading.cut |= reason != "STOP"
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
