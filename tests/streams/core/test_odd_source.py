"""A webhook's event that was written by hand."""

from tests.rigs.cluster import CHAT, chat
from tests.simulation.driver import Driver


def test_an_offset_that_cannot_be_stored_is_refused():
    hook = {"scheme": "github", "secret_env": "SECRET", "url": CHAT, "body": chat("Hi")}
    source = {"webhook": "w", "delivery": "d", "redrive_of": 2**64}
    assert Driver(webhooks={"w": hook}).submit("Hi", source=source).outcome == "invalid_request"
