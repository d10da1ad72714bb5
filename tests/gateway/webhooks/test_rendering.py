"""From a verified delivery to its requests, and the settings that stop start-up."""

import json
from urllib.parse import urlencode

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from carpool.dispatch.callbacks import Receiver
from carpool.gateway.webhooks.hook import Hook
from carpool.schemas.errors import Refusal
from carpool.schemas.events.public import Options
from carpool.schemas.settings.environment import SetupError
from carpool.schemas.settings.sources import Webhook
from carpool.schemas.sources.payloads import number_of, parse
from tests.rigs.cluster import chat
from tests.rigs.webhooks import SCHEMES, SECRET, hook

FORM = "application/x-www-form-urlencoded"


def requests(payload, headers=(), **options):
    own = Hook("w", Webhook(**hook(**options)))
    whole = own.read(dict(headers), json.dumps(payload).encode())
    return [own.request(event) for event in own.split(whole)]


def sources(*args, **options):
    found = requests(*args, **options)
    return [each and Options.model_validate_json(each.options).source for each in found]


def prompt(template, payload, headers=(), **options):
    (request,) = requests(payload, headers, body=chat(template), **options)
    return json.loads(request.body)["messages"][0]["content"]


ORDER = {
    "id": 7,
    "paid": True,
    "note": None,
    "name": "Zoë <b>",
    "items": [{"sku": "a", "tags": None}, {"sku": "b"}],
    "keys": {"z": 1, "a": None},
}


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("{{ payload.id }} {{ payload.paid }} {{ payload.name }}\n", "7 true Zoë <b>\n"),
        ("{{ payload.items[1].sku }} {{ payload['items'][-2]['sku'] }}", "b a"),
        ("{{ payload.keys }}", '{"z":1,"a":null}'),
        ("{{ [payload.name, payload.note] | tojson }}", '["Zoë <b>",null]'),
        ("{% for x in payload.items %}{{ loop.index }}{{ x.sku }}{% endfor %}", "1a2b"),
        ("{% for k, v in payload.keys.items() %}{{ k }}={{ v }};{% endfor %}", "z=1;a=;"),
        ("{{ payload.items | map(attribute='sku') | join('+') }}", "a+b"),
        ("{{ payload.items | map(attribute='sku') }}", '["a","b"]'),
        ("{{ payload.name[:3].upper() }} {{ payload.get('x', payload.id) }}", "ZOË 7"),
        ("[{{ payload.note }}{{ payload.note | trim }}{{ payload.note | truncate(9) }}]", "[]"),
        ("[{{ payload.note.strip() ~ payload.note }}{{ 'x' if payload.note }}]", "[]"),
        ("{{ payload.note is none }} {{ payload.note == none }}", "true true"),
        (
            "{{ payload.a.b | default('none given') }} {{ payload.a is defined }}",
            "none given false",
        ),
    ],
)
def test_a_template_sees_the_payload_as_json(template, text):
    assert prompt(template, ORDER) == text


@settings(max_examples=100, deadline=None, database=None)
@given(st.lists(st.text() | st.sampled_from(['"}],"model":"x', "{{ 7*7 }}", "{%", "\\"])))
def test_a_payload_stays_text(parts):
    text = "".join(parts)
    assert json.loads(requests({"text": text})[0].body) == chat(text)


@pytest.mark.parametrize(
    ("template", "named"),
    [
        ("{{ payload.issue.body }}", "payload.issue.body"),
        ("{{ payload.values }}", "payload.values"),
        ("{{ payload.name.title }}", "payload.name.title"),
        ("{{ payload.note.author }}", "payload.note.author"),
        ("{{ payload.items[5].sku }}", "payload.items.5.sku"),
        ("{{ [payload.gone] | tojson }}", "payload.gone"),
        ("{{ payload.items | map(attribute='price') | join }}", "price"),
        ("{{ payload.__class__ }}", "payload.__class__"),
        ("{{ payload.name + 1 }}", "TypeError"),
        ("{{ payload.name.__len__() }}", "SecurityError"),
        ("{{ payload.items.append(1) }}", "SecurityError"),
    ],
)
def test_a_payload_that_does_not_fit_is_refused_by_name(template, named):
    with pytest.raises(Refusal, match=r"in webhooks\.w\.body\.messages\.0\.content") as refused:
        prompt(template, ORDER)
    assert named in str(refused.value)
    assert "Zoë" not in str(refused.value)


@pytest.mark.parametrize("payload", [{"a": 1}, {"a": 1, "b": None}, {"a": "", "b": " "}])
@pytest.mark.parametrize("setting", ["entity", "delivery_id"])
def test_a_null_or_empty_name_never_joins_unrelated_events(setting, payload):
    with pytest.raises(Refusal, match=f"webhooks.w.{setting}"):
        requests(payload | {"text": "x"}, **{setting: "{{ payload.a }}{{ payload.b }}"})


def test_long_names_stay_distinct():
    events = [{"text": "x", "id": "a" * 500 + end} for end in "12"]
    first, second = sources(events, entity="{{ payload.id }}", delivery_id="{{ payload.id }}")
    assert first.entity != second.entity
    assert first.identity != second.identity


@pytest.mark.parametrize(
    ("expression", "passed"),
    [
        ("payload.action in ['opened', 'edited']", [True, False, False]),
        ("{{ payload.action != 'closed' }}", [True, False, True]),
        ("payload.action.startswith('o')", [True, False, False]),
        ("payload.issue.labels | selectattr('name', 'eq', 'bug')", [False, True, False]),
        ("event == 'note'", [False, False, True]),
    ],
)
def test_a_filter_takes_a_missing_field_as_null(expression, passed):
    closed = {"action": "closed", "issue": {"labels": [{"name": "bug"}]}}
    events = [each | {"text": "x"} for each in ({"action": "opened"}, closed, {"type": "note"})]
    assert [bool(each) for each in requests(events, filter=expression)] == passed


def test_each_event_of_an_array_has_an_identity_of_its_own():
    delivery = {"id": "batch", "shop": "s", "events": [{"text": "a"}, {"text": "a"}]}
    options = {"events": "payload.events", "body": chat("{{ delivery.shop }}{{ payload.text }}")}

    def identities(headers=(), **more):
        return [each.identity for each in sources(delivery, headers, **options, **more)]

    assert json.loads(requests(delivery, **options)[1].body) == chat("sa")
    assert identities({"webhook-id": "m"}) == ["m#0", "m#1"]
    assert identities(delivery_id="{{ delivery.id }}") == ["batch#0", "batch#1"]
    assert len(set(identities(scheme="github"))) == 2
    with pytest.raises(Refusal, match=r"lacks payload\.rows, in webhooks\.w\.events"):
        requests(delivery, events="payload.rows")
    with pytest.raises(Refusal, match="not an array"):
        requests(delivery, events="payload.shop")


@pytest.mark.parametrize(
    ("options", "header"),
    [
        ({"scheme": "github"}, "x-github-delivery"),
        ({"scheme": "shopify"}, "x-shopify-webhook-id"),
        (SCHEMES["hmac"] | {"delivery_id": "{{ headers['x-id'] }}"}, "x-id"),
    ],
)
def test_an_unsigned_id_is_only_a_label(options, header):
    (first,), (replayed,), (changed,) = (
        sources({"text": text}, {header: id, "x-github-event": id}, **options)
        for id, text in (("1", "a"), ("2", "a"), ("1", "b"))
    )
    assert (first.delivery, replayed.delivery) == ("1", "2")
    assert replayed.identity == first.identity != changed.identity


def test_one_body_under_two_topics_is_two_events_if_it_makes_two_requests():
    options = {"scheme": "shopify", "body": chat("{{ event }}: {{ payload.id }}")}
    created, paid = (sources(ORDER, {"x-shopify-topic": t}, **options)[0] for t in ("new", "paid"))
    assert created.identity != paid.identity


def test_an_id_that_cannot_be_forged_is_the_identity():
    payload = {"id": "evt_1", "text": "a"}
    assert sources(payload, {"idempotency-key": "k"}, scheme="gitlab")[0].identity == "k"
    assert sources(payload, {"svix-id": "m\udcff"})[0].identity == "m\\udcff"
    assert sources(payload, {"webhook-id": "m"}, scheme="stripe")[0].identity == "evt_1"


def test_templates_never_see_a_credential():
    headers = {"X-Gitlab-Token": SECRET, "Authorization": "Basic x", "X-Shop": "s"}
    assert prompt("{{ headers }}", {}, headers, scheme="gitlab") == '{"x-shop":"s"}'


@pytest.mark.parametrize(
    ("body", "content_type", "payload"),
    [
        ('\ufeff{"a": "é"}', "application/json; charset=utf-8", {"a": "é"}),
        (' {"a": "1+1=2&3"}', FORM, {"a": "1+1=2&3"}),
        ("a=%C3%A9+x&b=&c=1&c=2", FORM.title(), {"a": "é x", "b": "", "c": ["1", "2"]}),
        (urlencode({"payload": '{"a": 1}'}), FORM, {"a": 1}),
        ("payload=heavy", FORM, {"payload": "heavy"}),
    ],
)
def test_json_and_forms_are_read(body, content_type, payload):
    assert parse(body.encode(), content_type) == payload


@pytest.mark.parametrize("body", [b'{"a": ', b'{"a": "\xff"}', b"[" * 100_000, b"a=%FF"])
@pytest.mark.parametrize("content_type", ["", FORM])
def test_an_unreadable_body_is_refused(body, content_type):
    with pytest.raises(Refusal, match="The body is"):
        parse(body, content_type)


@pytest.mark.parametrize(
    "rising",
    [
        ["-1", "2", "9", "9.5", "10", "1e3", str(2**63), str(2**63 + 1)],
        [
            "2026-03-01T13:00:00+02:00",
            "2026-03-01T12:00:00Z",
            "2026-03-01t12:00:00.5z",
            "2026-03-01 12:00:01 UTC",
            "2026-03-01 13:00:02 +0100",
            "2026-03-01T12:00:03",
            "Sun, 01 Mar 2026 12:00:04 GMT",
            "1772366405",
            "2026-03-01T08:00:00.123456789-05:00",
            "2026-03-02",
        ],
    ],
)
def test_versions_order_by_value_not_by_spelling(rising):
    events = [{"text": "x", "at": each} for each in rising]
    found = sources(events, entity="{{ payload.text }}", version="{{ payload.at }}")
    versions = [each.version for each in found]
    assert versions == sorted(set(versions))


@pytest.mark.parametrize("version", ["v10", "01/02/2026", "1.2.3", "nan", "1,5"])
def test_a_version_whose_order_is_a_guess_is_refused(version):
    with pytest.raises(Refusal, match=r"neither a number nor a time, in webhooks\.w\.version"):
        requests({"text": version}, entity="{{ payload.text }}", version="{{ payload.text }}")


@settings(max_examples=200, deadline=None, database=None)
@given(st.lists(st.sampled_from([*"0129-+:,.TZe ", "Mar", "2026", "12:00", "9" * 30, "GMT"])))
def test_any_text_is_a_finite_number_or_none(parts):
    assert abs(number_of("".join(parts)) or 0) < float("inf")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"secret_env": ["HOOK_SECRET", "UNSET"]}, "secret_env names the variable UNSET"),
        ({"secret_env": []}, "secret_env must name"),
        ({"secret_env": "NOT_BASE64"}, "secret_env: NOT_BASE64 must hold base64"),
        ({"url": "/v1/chat"}, "url: Unknown url"),
        ({"body": {"messages": []}}, "body needs a model"),
        ({"body": chat("{{ payload.text")}, "body.messages.0.content: unexpected end"),
        ({"body": chat("{{ paylod.text }}")}, "content: paylod is not a variable"),
        ({"body": chat("{% if event %}{{ event | shout }}{% endif %}")}, "No filter named 'shout'"),
        ({"body": chat("{% include 'other' %}")}, "content: a template cannot load"),
        ({"filter": "payload.action = 'opened'"}, "filter: expected token"),
        ({"events": "{{ payload.a }} {{ payload.b }}"}, "events: must be one expression"),
        ({"entity": "payload.id"}, "entity would be the same for every event"),
        ({"version": "{{ payload.at }}"}, "version needs entity"),
    ],
)
def test_a_wrong_setting_is_named(options, message, monkeypatch):
    monkeypatch.setenv("NOT_BASE64", "whsec_")
    with pytest.raises(SetupError, match=r"^webhooks\.w\.") as error:
        Hook("w", Webhook(**hook(**options)))
    assert message in str(error.value)


@pytest.mark.parametrize("value", ["", "whsec_", "a", "é"])
def test_a_wrong_callback_secret_is_named(value, monkeypatch):
    monkeypatch.setenv("CALLBACK_SECRET", value)
    own = Webhook(**hook(callback_url="http://127.0.0.1/"))
    with pytest.raises(SetupError, match=r"^webhooks\.w\.callback_secret_env"):
        Receiver(name="w", url=own.callback_url, hook=own, http=None)
