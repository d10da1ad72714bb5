"""Answers are checked against what was asked for, once for each attempt."""

import pytest

from carpool.dispatch.contracts import violation
from carpool.schemas.dialects.base import Contract, Reading
from tests.dispatch.limiters import script
from tests.dispatch.rig import Provider, Rig, codes, completion, simulated

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
ASKED = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}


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
        ({"type": "no such type"}, ["1"], ""),
        ({"$ref": "#"}, ["1"], ""),
    ],
)
def test_json_answers(schema, texts, problem):
    found = violation(Contract(json=True, schema=schema), Reading(texts=dict(enumerate(texts))))
    assert problem in found and bool(problem) == bool(found)
    assert "secret" not in found


@pytest.mark.parametrize(
    ("name", "arguments", "problem"),
    [
        ("count", '{"n": 1}', ""),
        ("ping", "", ""),
        ("count", "{}", "break the schema"),
        ("count", '{"n": ', "are not JSON"),
        ("erase", "{}", "not offered"),
    ],
)
def test_tool_calls(name, arguments, problem):
    contract = Contract(json=True, tools={"count": SCHEMA, "ping": None})
    found = violation(contract, Reading(calls={0: [name, arguments]}))
    assert problem in found and bool(problem) == bool(found)


def test_a_schema_cannot_have_a_file_read(tmp_path):
    (path := tmp_path / "schema.json").write_text('{"type": "string"}')
    contract = Contract(json=True, schema={"$ref": path.as_uri()})
    assert violation(contract, Reading(texts={0: "1"})) == ""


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
