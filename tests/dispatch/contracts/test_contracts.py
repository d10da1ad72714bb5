"""Answers are checked against what was asked for, once for each attempt."""

import asyncio

import pytest

from carpool.dispatch.contracts import violations as contracts
from carpool.dispatch.contracts.checkers import Checkers
from carpool.schemas.dialects import resolve
from carpool.schemas.dialects.generation import Contract, Reading
from tests.dispatch.limiters import script
from tests.dispatch.rig import Provider, Reply, Rig, codes, completion, simulated

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
ASKED = {
    "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA, "strict": True}}
}
RULES = resolve("/v1/chat/completions").endpoint.contract({}).rules
NULLABLE = {"type": "string", "enum": ["a"], "nullable": True}


def violation(contract, reading):
    async def check():
        checkers = Checkers()
        try:
            return await contracts.violation(contract, reading, checkers, "default")
        finally:
            await checkers.close()

    return asyncio.run(check())


@pytest.mark.parametrize(
    ("schema", "texts", "problem"),
    [
        (None, ['{"a": 1}'], ""),
        (None, ["```json\n{}\n```"], "are not JSON"),
        (None, [""], "are not JSON"),
        (None, ["[" * 100_000], "are not JSON"),
        (SCHEMA, ['{"n": 1}'], ""),
        (SCHEMA, ['{"n": 1}', '{"n": "secret"}'], "break the schema at /properties/n/type"),
        ({"$defs": {"a": SCHEMA}, "$ref": "#/$defs/a"}, ["{}"], "break the schema"),
        ({"type": "string", "format": "email"}, ['"not one"'], ""),
        (NULLABLE, ["null"], ""),
        (NULLABLE, ["1"], "break the schema"),
        ({"$defs": {"a": SCHEMA}, "$ref": "#/$defs/a", "nullable": True}, ["null"], ""),
        ({"properties": {"a": NULLABLE, "b": {"$ref": "#/properties/a"}}}, ['{"b": null}'], ""),
        ({"properties": {"nullable": {"type": "integer"}}}, ['{"nullable": null}'], "break"),
        ({"type": "string"}, ['"\ud83d' + '\ude00"'], ""),
        ({"$ref": "#"}, ["1"], ""),
        ({"pattern": "^a+$"}, ['"aa"'], ""),
        ({"pattern": "^a+$"}, ['"aa"', '"secret"'], "break the schema at /pattern"),
        ({"items": {"$ref": "#"}, "type": "array"}, ["[[[1]]]"], "break the schema at /"),
    ],
)
def test_json_answers(schema, texts, problem):
    contract = Contract(json=True, schema=schema, strict=True, rules=RULES)
    found = violation(contract, Reading(texts=dict(enumerate(texts))))
    assert problem in found and bool(problem) == bool(found)
    assert "secret" not in found


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"type": "no such type"}, "1"),
        ({"uniqueItems": True}, "[1, 1]"),
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, "1"),
        ({"patternProperties": {"a": False}, "additionalProperties": False}, '{"a": 1}'),
        (SCHEMA, '{"n": NaN}'),
        (None, r'"\udcad"'),
    ],
)
def test_what_was_not_promised_or_cannot_be_read_is_no_violation(schema, text):
    contract = Contract(json=True, schema=schema, strict=True, rules=RULES)
    assert violation(contract, Reading(texts={0: text})) is None


@pytest.mark.parametrize(
    ("url", "answer"),
    [
        (
            "/v1/chat/completions",
            {"choices": [{"message": {"tool_calls": [{"custom": {"input": "ls"}}]}}]},
        ),
        ("/v1/responses", {"output": [{"type": "custom_tool_call", "input": "ls"}]}),
    ],
)
def test_calling_a_custom_tool_does_not_break_json_mode(url, answer):
    resolve(url).endpoint.read(reading := Reading(), answer, streamed=False)
    assert violation(Contract(json=True), reading) == ""


@pytest.mark.parametrize(
    ("name", "arguments", "problem"),
    [
        ("count", '{"n": 1}', ""),
        ("ping", "", ""),
        ("count", "{}", "break the schema"),
        ("count", '{"n": ', "are not JSON"),
    ],
)
def test_tool_calls(name, arguments, problem):
    contract = Contract(
        json=True, tools={"count": SCHEMA, "ping": None}, strict_tools={"count"}, rules=RULES
    )
    found = violation(contract, Reading(calls={0: [name, arguments]}))
    assert problem in found and bool(problem) == bool(found)


@simulated
async def test_a_function_in_a_namespace_was_offered():
    group = {"type": "namespace", "name": "crm", "tools": [{"type": "function", "name": "find"}]}
    body = {"input": "Q", "tools": [{"type": "function", "name": "ping"}, group]}
    call = {"type": "function_call", "namespace": "crm", "name": "find", "arguments": "{}"}
    async with Rig(provider := Provider(lambda _: Reply(body={"output": [call]}))) as rig:
        answer = await rig.send(body, url="/v1/responses")
    assert (codes([answer]), len(provider.calls)) == (["ok"], 1)


def test_a_schema_cannot_have_a_file_read(tmp_path):
    (path := tmp_path / "schema.json").write_text('{"type": "string"}')
    contract = Contract(json=True, schema={"$ref": path.as_uri()})
    assert violation(contract, Reading(texts={0: "1"})) is None


@pytest.mark.parametrize(
    ("policy", "bad_answers", "routes", "code"),
    [
        ("retry", 1, ["main", "main"], "ok"),
        ("retry", 4, ["main", "main", "backup", "backup"], "contract_violation"),
        ("reroute", 1, ["main", "backup"], "ok"),
        ("dead_letter", 1, ["main"], "contract_violation"),
    ],
)
@simulated
async def test_a_violation_is_handled_by_policy(policy, bad_answers, routes, code):
    provider = Provider(script(*[completion("{}")] * bad_answers, completion('{"n": 1}')))
    async with Rig(provider, 1, {"on_violation": policy, "fallback": ["backup"]}, {}) as rig:
        answer = await (request := rig.send(ASKED))
    assert (provider.routes, codes([answer])) == (routes, [code])
    assert answer.reusable == (code == "ok") == (request.validation == "passed")


@pytest.mark.parametrize("reason", ["length", "content_filter"])
@simulated
async def test_an_answer_marked_as_cut_off_passes_through_uncached(reason):
    async with Rig(provider := Provider(script(completion('{"n', finish_reason=reason)))) as rig:
        answer = await rig.send(ASKED)
    assert (answer.error, answer.reusable, len(provider.calls)) == (None, False, 1)
    assert reason.encode() in answer.body
