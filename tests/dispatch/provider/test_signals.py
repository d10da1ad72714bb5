"""What a provider's refusal is taken to mean."""

import json
import math
from email.utils import formatdate

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from carpool.dispatch.provider.signals import classify, is_our_key, retry_hint, status_of
from carpool.dispatch.provider.watch import amount_in
from carpool.schemas.dialects.values import error_in

NOW = 1_900_000_000  # Sunday 17 March 2030, 17:46:40 UTC.
fuzz = settings(max_examples=150, deadline=None, derandomize=True, database=None)


def gemini(*quota_ids, delay="12s", message="You exceeded your current quota."):
    details = [{"violations": [{"quotaId": each} for each in quota_ids]}, {"retryDelay": delay}]
    return {"code": 429, "status": "RESOURCE_EXHAUSTED", "message": message, "details": details}


@pytest.mark.parametrize(
    ("headers", "error", "wait_s"),
    [
        ({"retry-after": "2"}, {}, 2),
        ({"retry-after": "0.5"}, {}, 0.5),
        ({"retry-after": "2", "retry-after-ms": "1250"}, {}, 1.25),
        ({"retry-after": "Sun, 17 Mar 2030 17:47:10 GMT"}, {}, 30),
        ({"retry-after": "Sunday, 17-Mar-30 17:47:10 GMT"}, {}, 30),
        ({"retry-after": "Sun Mar 17 17:47:10 2030"}, {}, 30),
        ({"retry-after": "Sun, 17 Mar 2030 17:00:00 GMT"}, {}, 0),
        ({"retry-after": "soon"}, {"message": "Please try again in 1m3.5s."}, 63.5),
        ({}, {"message": "Please try again in 20ms."}, 0.02),
        ({}, gemini(delay="1.5s"), 1.5),
        ({}, gemini(message="Please retry in 12.4s."), 12.4),
        ({"x-ratelimit-remaining-tokens": "0", "x-ratelimit-reset-tokens": "6m0s"}, {}, 360),
        ({"x-ratelimit-remaining-tokens": "9", "x-ratelimit-reset-tokens": "6m0s"}, {}, None),
        *(({"retry-after": bad}, {}, None) for bad in ("-1", "nan", "inf", "1e999", "")),
    ],
)
def test_retry_hints(headers, error, wait_s):
    assert retry_hint(headers, error, NOW) == pytest.approx(wait_s)


@pytest.mark.parametrize(
    ("status", "error", "kind"),
    [
        (429, {"message": "Rate limit reached: Limit 900, Used 890, Requested 50."}, "throttled"),
        (429, {"message": "Request too large: Limit 900, Requested 901."}, "rejected"),
        (429, {"code": "slow_down"}, "throttled"),
        (429, {"type": "insufficient_quota", "code": "credit_balance_exhausted"}, "exhausted"),
        (429, {"code": "billing_not_active"}, "exhausted"),
        (429, {"details": {"error_code": "enforced_spend_limit_reached"}}, "exhausted"),
        (429, {"message": "Please retry in 24h."}, "exhausted"),
        (429, gemini("GenerateRequestsPerMinutePerProject"), "throttled"),
        (429, gemini("GenerateRequestsPerMinute", "GenerateRequestsPerDay"), "exhausted"),
        (429, gemini(message="Quota exceeded, limit: 0, model: m"), "exhausted"),
        (429, {"message": "Resource has been exhausted"}, "throttled"),
        (402, {"status": "RESOURCE_EXHAUSTED"}, "rejected"),
        (402, {"metadata": {"limit_source": "openrouter_credits"}}, "rejected"),
        (402, {"metadata": {"limit_source": "openrouter_in_flight_budget"}}, "throttled"),
        (402, {"metadata": {"reason": "weight_exceeds_budget"}}, "rejected"),
        (500, {"message": "input is too large to process"}, "rejected"),
        *((status, {}, "failed") for status in (408, 409, 500, 502, 503, 529)),
        *((status, {}, "rejected") for status in (400, 404, 413, 422)),
    ],
)
def test_kinds_of_refusal(status, error, kind):
    assert classify(status, {}, error, NOW)[0] == kind


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ({"error": {"code": 429, "message": "Slow down"}}, 429),
        ([{"error": {"code": 503}}], 503),
        ({"error": {"code": "rate_limit_exceeded"}}, 429),
        ({"response": {"error": {"code": "insufficient_quota"}}}, 429),
        ({"error": {"type": "invalid_request_error"}}, 400),
        ({"error": "Something broke"}, 502),
    ],
)
def test_errors_that_come_with_200(body, status):
    assert status_of(error_in(json.dumps(body).encode())) == status


def test_a_refused_key_is_told_from_a_refused_prompt():
    assert is_our_key(401, {})
    assert is_our_key(400, {"details": [{"reason": "API_KEY_INVALID"}]})
    assert not is_our_key(403, {"metadata": {"reasons": ["violence"], "flagged_input": "..."}})


@pytest.mark.parametrize(
    ("data", "amount"),
    [
        ({"a": {"0": 12.5}}, 12.5),
        ({"a": {"0": "-3.10"}}, -3.1),
        ({"a": {"0": 0}}, 0),
        *(({"a": {"0": bad}}, None) for bad in (None, False, "n/a", "NaN", {}, [])),
        ({"a": 3}, None),
    ],
)
def test_a_balance_that_cannot_be_read_is_unknown(data, amount):
    assert amount_in(data, "a.0") == amount


def test_a_balance_may_be_in_a_list():
    assert amount_in({"infos": [{"total": "1"}, {"total": "7"}]}, "infos.1.total") == 7


_PIECES = (*"0123456789.-+e :,smh", "ms", "GMT", "Sun, ", "Mar ", "9" * 400, "retry in ", "Limit ")
texts = st.text() | st.lists(st.sampled_from(_PIECES)).map("".join)
dates = st.tuples(*[st.integers(-99, 10**12) | st.integers(0, 31)] * 4).map(
    lambda n: f"Sun, {n[0]} Mar {n[1]} {n[2]}:00:00 +{n[3]}"
)
_HEADERS = ("retry-after", "retry-after-ms", "x-ratelimit-remaining-tokens")
_FIELDS = ("error", "message", "code", "type", "details", "retryDelay", "violations", "metadata")
values = st.recursive(
    st.none() | st.integers() | texts,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(_FIELDS), inner),
    max_leaves=6,
)


@fuzz
@given(
    st.sampled_from((402, 429, 503)),
    st.dictionaries(st.sampled_from((*_HEADERS, "x-ratelimit-reset-tokens")), texts | dates),
    st.binary() | values.map(lambda value: json.dumps(value).encode()),
)
def test_no_reply_makes_an_error_or_an_endless_wait(status, headers, body):
    error = error_in(body)
    _, wait_s = classify(status, headers, error, NOW)
    assert wait_s is None or (math.isfinite(wait_s) and 0 <= wait_s <= 3600)
    assert 400 <= status_of(error) < 600


@fuzz
@given(st.integers(1, 3_599_999))
def test_every_spelling_of_a_wait_means_the_same(ms):
    spellings = [
        ({"retry-after-ms": str(ms)}, {}),
        ({"retry-after": str(ms / 1000)}, {}),
        ({"retry-after": formatdate(NOW, usegmt=True)}, {}),
        ({}, gemini(delay=f"{ms / 1000:.9f}s")),
        ({}, {"message": f"Try again in {ms // 60_000}m{ms % 60_000 / 1000}s."}),
    ]
    hints = [retry_hint(headers, error, NOW - ms / 1000) for headers, error in spellings]
    assert hints == pytest.approx([ms / 1000] * 5, abs=1e-6)
