"""Builds a value that fits an ordinary JSON Schema, or Gemini's variant of one."""

import math
from typing import Any

# Below this depth only what the schema demands is built, so that recursive schemas end.
_FULL_DEPTH = 4
_FORMATS = {
    "date-time": "2025-01-01T00:00:00Z",
    "date": "2025-01-01",
    "time": "00:00:00Z",
    "duration": "PT1S",
    "email": "someone@example.com",
    "uri": "https://example.com/",
    "uuid": "00000000-0000-4000-8000-000000000000",
}
_SPELLINGS = {
    "any_of": "anyOf",
    "oneOf": "anyOf",
    "min_items": "minItems",
    "max_items": "maxItems",
    "min_length": "minLength",
    "max_length": "maxLength",
}


def instance_of(root: Any, text: str) -> Any:
    """Free strings hold `text`, so that answers to different prompts differ.

    `pattern`, `uniqueItems` and conditional keywords are not honoured.
    """

    def build(node: Any, depth: int) -> Any:
        if isinstance(node, bool):
            return text
        given: dict[str, Any] = node
        schema = {_SPELLINGS.get(key, key): value for key, value in given.items()}
        full = depth < _FULL_DEPTH
        if "$ref" in schema:
            target = root
            for step in schema.pop("$ref").split("/")[1:]:
                target = target[step]
            return build(target | schema, depth)
        if "const" in schema:
            return schema["const"]
        if "enum" in schema:
            return schema["enum"][0]
        if "allOf" in schema:
            parts = [build(part, depth) for part in schema["allOf"]]
            if all(isinstance(part, dict) for part in parts):
                return {name: value for part in parts for name, value in part.items()}
            return parts[0]
        if "anyOf" in schema:
            if full:
                return build(min(schema["anyOf"], key=lambda o: o.get("type") == "null"), depth)
            return build(min(schema["anyOf"], key=lambda o: "$ref" in o), depth)

        kind = schema.get("type", "object" if "properties" in schema else "string")
        kinds: list[str] = [kind] if isinstance(kind, str) else kind
        if not full and ("null" in kinds or schema.get("nullable")):
            return None
        match min(kinds, key=lambda name: name == "null").lower():
            case "object":
                return {
                    name: build(child, depth + 1)
                    for name, child in schema.get("properties", {}).items()
                    if full or name in schema.get("required", ())
                }
            case "array":
                items = [build(child, depth + 1) for child in schema.get("prefixItems", ())]
                size = max(int(schema.get("minItems", 0)), int(full))
                while len(items) < min(size, int(schema.get("maxItems", size))):
                    items.append(build(schema.get("items", True), depth + 1))
                return items
            case "string":
                padded = text.ljust(int(schema.get("minLength", 0)), ".")
                fitted = padded[: int(schema.get("maxLength", len(padded)))]
                return _FORMATS.get(schema.get("format", ""), fitted)
            case "integer" | "number":
                return _number(schema)
            case "boolean":
                return True
            case _:
                return None

    return build(root, 0)


def _number(schema: dict[str, Any]) -> float:
    step = schema.get("multipleOf", 1)
    low = schema.get("minimum", schema.get("exclusiveMinimum", -math.inf))
    high = schema.get("maximum", schema.get("exclusiveMaximum", math.inf))
    nearest = int(min(max(step, low), high) // step)
    for value in (nearest * step, (nearest + 1) * step, (nearest - 1) * step):
        excluded = value in (schema.get("exclusiveMinimum"), schema.get("exclusiveMaximum"))
        if low <= value <= high and not excluded:
            return value
    return (low + high) / 2
