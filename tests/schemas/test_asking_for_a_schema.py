"""Each API is asked for a user's schema in a form that it accepts."""

import pytest

from carpool.schemas.dialects import DIALECTS, resolve

TEXT = {"type": "string"}


def an_object(required=("a",), **fields):
    return {"type": "object", "properties": fields, "required": list(required)}


def contract(dialect, schema):
    url, body = DIALECTS[dialect].prompt("model", "Question", None)
    endpoint = resolve(url).endpoint
    return endpoint.contract(endpoint.with_schema(body, schema))


@pytest.mark.parametrize("dialect", ["openai", "anthropic"])
def test_every_object_is_closed(dialect):
    asked = contract(dialect, an_object(a={"type": "array", "items": an_object(a=TEXT)}))
    assert asked.strict and asked.schema["additionalProperties"] is False
    assert asked.schema["properties"]["a"]["items"]["additionalProperties"] is False


@pytest.mark.parametrize(
    "schema", [an_object(a=TEXT, b=TEXT), an_object(a=TEXT | {"minLength": 2}), an_object(a={})]
)
def test_openai_gets_a_schema_as_it_is_if_strict_mode_would_refuse_it(schema):
    asked = contract("openai", schema)
    assert (asked.strict, asked.schema) == (False, schema)


def test_anthropic_is_told_in_words_what_it_cannot_enforce():
    field = contract("anthropic", an_object(a=TEXT | {"minLength": 2})).schema["properties"]["a"]
    assert field == TEXT | {"description": "{'minLength': 2}"}
