"""The schemas that Anthropic enforces, and rewriting one so that it is accepted."""

from __future__ import annotations

from ...bodies.fingerprint import Json
from ..generation import SchemaRules
from ..values import obj, objs, text_of

SCHEMA_RULES = SchemaRules(
    enforced=frozenset(
        {
            *("type", "enum", "const", "properties", "required", "additionalProperties"),
            *("anyOf", "$ref", "items"),
        }
    )
)


def as_accepted(schema: Json) -> Json:
    """Anthropic refuses an open object, or a keyword that it cannot enforce. Its SDKs move those
    keywords into the description, so that the model may still follow them."""
    known = SCHEMA_RULES.enforced | {"$defs", "title", "description"}
    accepted = {keyword: value for keyword, value in schema.items() if keyword in known}
    if others := {keyword: value for keyword, value in schema.items() if keyword not in known}:
        accepted["description"] = f"{text_of(schema.get('description'))} {others}".strip()
    for keyword in {"properties", "$defs"}.intersection(schema):
        accepted[keyword] = {n: as_accepted(obj(own)) for n, own in obj(schema[keyword]).items()}
    if "items" in schema:
        accepted["items"] = as_accepted(obj(schema["items"]))
    if "anyOf" in schema:
        accepted["anyOf"] = [as_accepted(each) for each in objs(schema["anyOf"])]
    return accepted | ({"additionalProperties": False} if "properties" in schema else {})
