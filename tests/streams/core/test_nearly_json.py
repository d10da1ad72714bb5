"""Events that their producer took for JSON are refused with a reply, not in silence."""

import pytest

from tests.rigs.cluster import chat
from tests.simulation.driver import Driver


@pytest.mark.parametrize("body", [chat("Cut short \ud83d"), chat("Hi", top_p=float("nan"))])
def test_the_caller_is_told(body):
    assert Driver().submit(body).outcome == "invalid_request"
