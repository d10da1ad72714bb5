import json
from contextvars import copy_context

import pytest

from carpool.workflows.simulator import vector_for
from tests.chaos.checker import Checker, signed
from tests.chaos.evidence import evidence_in, exchanges


@pytest.fixture
def checker():
    """Requests a and b are out, and the provider has answered "one", "two" and "one" again."""
    checker = Checker()
    checker.sent("plain", ["a", "b"])
    for number, prompt in enumerate(["one", "two", "one"], 1):
        checker.asked("red", prompt)
        checker.called(number, [prompt], acts=False, spoilt=False)
    return checker


def failures(checker):
    return [name for name, found in checker.verdict().failures.items() if found]


def test_a_shared_answer_passes_and_a_second_call_is_counted(checker):
    for name in "aba":
        checker.answered(name, "red", "one", signed("one", 1))
    assert failures(checker) == []
    assert checker.verdict().repeated_calls == 1


@pytest.mark.parametrize(
    ("tenant", "text", "options", "failure"),
    [
        ("red", signed("two", 2), {}, "wrong"),
        ("red", signed("one", 2), {}, "wrong"),
        ("red", signed("one", 1)[:-4], {}, "wrong"),
        ("red", signed("one", 1), {"alone": "b"}, "wrong"),
        ("red", signed("one", 3), {"key": "k"}, "wrong"),
        ("blue", signed("one", 1), {}, "crossed"),
    ],
)
def test_an_answer_that_is_not_the_callers_own_fails(checker, tenant, text, options, failure):
    checker.answered("a", "red", "one", signed("one", 1), key="k")
    checker.answered("b", tenant, "one", text, **options)
    assert failures(checker) == [failure]


def test_vectors_must_be_the_texts_own_and_paid_for_by_each_tenant(checker):
    checker.embedded("a", "red", ["two"], [vector_for("two", 8)])
    checker.embedded("b", "blue", ["two"], [vector_for("two", 8)])
    assert failures(checker) == ["crossed"]
    checker.embedded("b", "red", ["one"], [vector_for("two", 8)])
    assert failures(checker) == ["wrong", "crossed"]


def test_silence_and_expiry_are_loss(checker):
    checker.failed("a", "expired")
    assert checker.verdict().lost == ["a: expired", "b"]


def test_a_state_changing_call_may_not_be_made_twice(checker):
    for number in (4, 5):
        checker.called(number, ["act"], acts=True, spoilt=number == 4)
    assert checker.verdict().acted_twice == ["act"]


@pytest.mark.parametrize(
    ("tenant", "allowed", "found"),
    [
        ("red", True, []),
        ("blue", False, []),
        ("blue", True, ["crossed"]),
        ("red", False, ["wrong"]),
    ],
)
def test_an_id_is_for_its_maker_alone(tenant, allowed, found):
    checker = Checker()
    checker.made("red", "conv_1")
    checker.tried("a", tenant, "conv_1", allowed=allowed)
    assert failures(checker) == found


def test_another_tenants_id_may_not_even_reach_the_provider():
    checker = Checker()
    checker.made("red", "conv_1")
    checker.reached(id="conv_1", tenant="red")
    assert failures(checker) == []
    checker.reached(id="conv_1", tenant="blue")
    assert failures(checker) == ["crossed"]


def test_only_what_a_cancel_named_in_time_may_be_cancelled():
    checker = Checker()
    checker.sent("kafka", ["red.1", "red.2", "blue.1"])
    with checker.cancelling("red."):
        checker.failed("red.1", "cancelled")
    checker.sent("kafka", ["red.3"])
    for name in ("red.2", "red.3", "blue.1"):
        checker.failed(name, "cancelled")
    assert [each.partition(":")[0] for each in checker.verdict().wrong] == ["red.3", "blue.1"]


def test_a_reply_must_name_the_route_that_answered_and_have_its_own_bytes():
    checker = Checker()
    checker.called(1, ["one"], acts=False, spoilt=False, route="second")
    checker.routed("a", signed("one", 1), "second")
    checker.got_bytes("a", b"sound", b"sound")
    assert failures(checker) == []
    checker.routed("b", signed("one", 1), "first")
    checker.got_bytes("c", b"soun", b"sound")
    assert len(checker.verdict().wrong) == 2


def test_the_whole_of_a_wrong_answer_is_on_disk_at_once(tmp_path):
    answer = b"long " * 1000

    def judge(checker):
        checker.called(1, ["two"], acts=False, spoilt=False)
        exchanges.set([{"got": answer}])
        checker.answered("a", "red", "one", signed("two", 1))

    with evidence_in(tmp_path) as evidence:
        copy_context().run(judge, Checker(evidence))
        finding, call = (
            json.loads((tmp_path / f"{name}.jsonl").read_text()) for name in ("findings", "history")
        )
    assert (finding["name"], finding["exchanges"]) == ("a", [{"got": answer.decode()}])
    assert (call["call"], call["prompts"]) == (1, ["two"])
