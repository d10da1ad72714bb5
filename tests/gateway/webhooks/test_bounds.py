"""No payload makes a delivery cost unbounded time or memory."""

import pytest

from carpool.schemas.errors import Refusal
from carpool.schemas.sources.payloads import parse

from .test_rendering import FORM, prompt

PAYLOAD = {"items": list(range(3000)), "text": "x" * 20_000}


@pytest.mark.parametrize(
    ("start", "unit", "end", "content_type"),
    [
        (b"[", b"[],", b"1]", "application/json"),
        (b"payload=[", b"1,", b"1]", FORM),
        (b"text=", b"%41", b"", FORM),
    ],
)
def test_millions_of_values_are_refused(start, unit, end, content_type):
    with pytest.raises(Refusal, match="over 1,000,000"):
        parse(start + unit * 1_100_000 + end, content_type)


@pytest.mark.parametrize(
    "inside",
    [
        "{{ payload.text }}",
        "x" * 20_000,
        "{% for b in payload.items %}{% if payload.items[b] < 0 %}!{% endif %}{% endfor %}",
        "{% if loop.length and payload.items | map('string') | sort | length < 0 %}!{% endif %}",
    ],
    ids=["a field", "its own text", "a loop", "a filter"],
)
def test_a_loop_that_a_payload_makes_huge_is_stopped(inside):
    with pytest.raises(Refusal, match=r"webhooks\.w\.body") as refused:
        prompt("{% for a in payload.items %}" + inside + "{% endfor %}", PAYLOAD)
    assert refused.value.fault.code == "too_large"


def test_an_honest_loop_is_not():
    template = "{% for a in payload.items if a %}{{ a }}/{{ loop.length }} {% endfor %}"
    assert prompt(template, PAYLOAD).endswith("2999/2999 ")
