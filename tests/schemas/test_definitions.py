"""The public models are the definitions. What repeats their fields must agree with them."""

from typing import get_args, get_type_hints

import msgspec
import pytest
from msgspec import NODEFAULT

from carpool.client.api import RequestOptions
from carpool.gateway.headers import OPTION_HEADERS
from carpool.gateway.webhooks.senders import SCHEMES
from carpool.schemas.errors import Fault
from carpool.schemas.events import wire
from carpool.schemas.events.public import Error, Options, Reply, Request
from carpool.schemas.settings.sources import Webhook

# Carpool fills these in, or the client takes them as arguments of their own.
SET_FOR_THE_CALLER = {
    *("v", "kind", "id", "caller", "tenant", "url", "body", "job"),
    *("key_name", "grouped", "redrive", "rendered", "packed", "column", "source"),
}
# HTTP has standard headers for these, or says them in its request line.
STANDARD_HEADERS = {
    *("deadline", "headers", "idempotency_key", "refresh", "traceparent"),
    *("method", "dialect", "content_type"),
}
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
    defined = public.model_json_schema()["properties"]
    for field in msgspec.structs.fields(fast):
        on_wire = msgspec.json.schema(field.type)
        assert json_types(on_wire) == json_types(defined[field.name]), field.name
        # `v` is always written, and `body` stays bytes.
        if field.name not in ("v", "body") and not public.model_fields[field.name].is_required():
            default = field.default_factory() if field.default is NODEFAULT else field.default
            assert default == defined[field.name]["default"], field.name


def test_every_webhook_scheme_has_a_sender():
    assert set(get_args(Webhook.model_fields["scheme"].annotation)) == set(SCHEMES)
