import json
import re
from pathlib import Path

import pytest

from tests.rigs.cluster import CHAT, chat
from tests.rigs.commands import home as home
from tests.rigs.commands import invoke
from tests.schemas.planning import with_schema

pytestmark = pytest.mark.usefixtures("home")


def explain(*requests, flags=()):
    ran = invoke("explain", "--json", *flags, stdin="\n".join(map(json.dumps, requests)))
    assert ran.code == 0, ran.err
    return json.loads(ran.out)


def weighed(*requests):
    (comparison,) = explain(*requests)["comparisons"]
    return {each["path"]: each["counts"] for each in comparison["differences"]}


async def test_the_fingerprint_is_the_one_that_a_worker_gives(carpool):
    cluster = await carpool(gateways=0)
    event = {"id": "1", "caller": "c", "url": CHAT, "body": chat("Café \n", top_p=1.0, n=1e0)}
    await cluster.produce(event)
    (reply,) = await cluster.replies(1)

    report = explain(event, event["body"], flags=("--config", cluster.config))

    assert [each["fingerprint"] for each in report["requests"]] == [reply["fingerprint"]] * 2
    assert report["comparisons"][0]["share_a_call"]
    assert not report["stand_in_route"]


def test_it_names_the_workloads_that_would_share_a_request(home):
    (home / "carpool.toml").write_text('[workloads.triage]\nshare = "always"')
    extraction = chat("A", temperature=1, response_format=with_schema("a"))
    changes_state = {
        "url": "/v1/responses",
        "body": {"model": "m", "input": "A", "background": True},
    }

    first, second = explain(extraction, changes_state)["requests"]
    (opted_in,) = explain(extraction, flags=("--workload", "extraction"))["requests"]

    assert (first["shared"], first["workloads"]) == (False, ["extraction", "ci", "triage"])
    assert (second["unshared"], second["workloads"]) == ("changes-state", [])
    assert (opted_in["shared"], opted_in["cache_ttl_s"]) == (True, 120)


def test_each_difference_is_said_to_count_or_not():
    first = chat("A", response_format=with_schema("reason", "answer"), logprobs=True)
    second = chat("A\n", response_format=with_schema("answer", "reason"), logprobs=1, stream=False)

    assert weighed({"body": first}, {"body": second, "schema_version": "2", "priority": 1}) == {
        "body.messages[0].content": False,
        "body.response_format.json_schema.schema.properties": True,
        "body.logprobs": True,
        "body.stream": False,
        "schema_version": True,
        "priority": False,
    }


def test_a_message_more_or_less_counts():
    longer = chat("A", messages=chat("A")["messages"] * 2)
    assert weighed(chat("A"), longer) == weighed(longer, chat("A")) == {"body.messages[1]": True}


def test_a_long_prompt_is_shown_where_it_differs_and_nothing_is_invisible():
    first, second = (chat("x" * 5000 + gap + "y" * 5000) for gap in (" ", "\xa0"))
    ran = invoke("explain", stdin=json.dumps([first, second]))
    assert "xxx yyy" in ran.out
    assert r"xxx\u00a0yyy" in ran.out
    assert len(ran.out) < 1500


def test_equivalent_sampled_requests_do_not_share_a_call():
    (pair,) = explain(chat("A", temperature=1), chat("A", temperature=1))["comparisons"]
    assert (pair["same_fingerprint"], pair["share_a_call"]) == (True, False)


def test_embeddings_are_compared_input_by_input():
    bodies = ({"model": "text-embedding-3-small", "input": list(texts)} for texts in ("ab", "bca"))
    (pair,) = explain(*bodies)["comparisons"]
    assert (pair["share_a_call"], pair["shared_inputs"]) == (False, 2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_the_same_however_it_was_saved(home, encoding):
    text = json.dumps(chat("Café"), indent=2, ensure_ascii=False)
    (home / "saved.json").write_text(f"\n{text}\n\n{text}", encoding=encoding, newline="\r\n")

    report = explain(chat("Café"), flags=("saved.json", "-"))

    assert [each["name"] for each in report["requests"]] == [
        *("saved.json #1", "saved.json #2", "stdin")
    ]
    assert len({each["fingerprint"] for each in report["requests"]}) == 1


def test_a_models_name_cannot_steer_the_terminal():
    ran = invoke("explain", stdin=json.dumps(chat("A", model="\x1b]0;title\x07")))
    assert r"\x1b]0;title\x07" in ran.out


@pytest.mark.parametrize(
    ("given", "why"),
    [
        (b"", "holds no request"),
        (b'{"model": "m"}\n{"model": ', "line 2"),
        (b'{"model": "caf\xe9"}', "not UTF-8"),
        (b'"text"', "must be a JSON object"),
        (b'{"model": "m", "input": "a"}', "Add --url"),
        (b'{"messages": []}', "needs a model"),
        (b'{"body": {"model": "m", "messages": []}, "shar": "always"}', "shar: unknown name"),
        pytest.param(b"[" * 100_000, "nested too deeply", id="deep"),
        pytest.param(b"{}" * 1001, "at most 1,000", id="many"),
    ],
)
def test_bad_input_is_named(given, why):
    ran = invoke("explain", stdin=given)
    assert (ran.code, ran.out) == (1, "")
    assert why in ran.err


def test_the_manuals_example():
    page = (Path(__file__).parents[2] / "docs/sharing.md").read_text()
    given, shown = re.search(r"(?s)explain <<'END'\n(.*?)END\n.*?```text\n(.*?)```", page).groups()
    assert invoke("explain", stdin=given) == (0, shown, "")
