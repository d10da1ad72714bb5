"""The public models are the definitions. What repeats their fields must agree with them."""

from typing import get_type_hints

import msgspec
import pytest

from carpool.client.api import RequestOptions
from carpool.gateway.headers import OPTION_HEADERS
from carpool.schemas.errors import Fault
from carpool.schemas.events import wire
from carpool.schemas.events.public import Error, Options, Reply, Request

# Carpool fills these in, or the client takes them as arguments of their own.
SET_FOR_THE_CALLER = {
    *("v", "kind", "id", "caller", "tenant", "url", "body", "job"),
    *("key_name", "grouped", "redrive", "rendered", "packed", "source"),
}
# HTTP has standard headers for these.
STANDARD_HEADERS = {"deadline", "headers", "idempotency_key", "refresh", "traceparent"}
COPIES = [(wire.WireReply, Reply), (Fault, Error)]


def json_types(schema):
    """The JSON types that a field's schema allows."""
    choices = schema.get("anyOf", [schema])
    return {"object" if "$ref" in choice else choice.get("type") for choice in choices}


def test_the_client_takes_every_option_that_a_caller_may_set():
    assert set(get_type_hints(RequestOptions)) == set(Request.model_fields) - SET_FOR_THE_CALLER


def test_the_gateway_takes_every_option_that_a_caller_may_set():
    own_headers = {header.field for header in OPTION_HEADERS.values()}
    assert own_headers <= set(Options.model_fields)
    assert own_headers | STANDARD_HEADERS == set(Request.model_fields) - SET_FOR_THE_CALLER


@pytest.mark.parametrize(("fast", "public"), COPIES)
def test_the_wire_has_the_fields_of_the_public_events(fast, public):
    assert {field.name for field in msgspec.structs.fields(fast)} == set(public.model_fields)


@pytest.mark.parametrize(("fast", "public"), COPIES)
def test_the_wire_has_the_types_and_defaults_of_the_public_events(fast, public):
    on_wire = msgspec.json.schema(fast)["$defs"][fast.__name__]["properties"]
    for name, defined in public.model_json_schema()["properties"].items():
        assert json_types(on_wire[name]) == json_types(defined), name
        if name not in ("v", "body"):  # `v` is always written, and `body` stays bytes.
            assert on_wire[name].get("default") == defined.get("default"), name
