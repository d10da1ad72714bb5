"""Slack, Zendesk and HubSpot, with signatures that were not made by Carpool's own code."""

import json
import time

import pytest
from hubspot.utils.signature import Signature
from slack_sdk.signature import SignatureVerifier

from carpool.gateway.webhooks.senders import sender_for
from carpool.schemas.settings.environment import SetupError
from carpool.schemas.settings.sources import Webhook
from tests.gateway.webhooks.test_senders import accepts
from tests.rigs.cluster import chat
from tests.rigs.webhooks import SECRET, hook, outcomes

HUBSPOT = {
    "scheme": "hmac",
    "header": "X-HubSpot-Signature-v3",
    "timestamp_header": "X-HubSpot-Request-Timestamp",
    "encoding": "base64",
    "signed": "{{ method }}{{ url }}{{ body }}{{ timestamp }}",
    "delivery_id": "{{ payload.eventId }}",
}


def from_slack(payload, age_s=0):
    body, at = json.dumps(payload, ensure_ascii=False), str(int(time.time() - age_s))
    proof = SignatureVerifier(SECRET).generate_signature(timestamp=at, body=body)
    return body, {"x-slack-request-timestamp": at, "x-slack-signature": proof}


def message(text):
    event = {"type": "message", "channel": "C1", "text": text}
    return {"type": "event_callback", "event_id": f"Ev{text}", "event": event}


async def test_slack_and_hubspot_are_heard_as_their_own_libraries_sign(carpool, provider):
    slack = hook(
        scheme="slack",
        filter="event == 'message'",
        entity="{{ payload.event.channel }}",
        burst="all",
        quiet_ms=2000,
        context={"channel": "{{ payload.event.channel }}"},
        body=chat("{% for each in burst %}{{ each.event.text }};{% endfor %}"),
    )
    cluster = await carpool(webhooks={"slack": slack, "crm": hook(**HUBSPOT)})

    challenge = {"type": "url_verification", "challenge": "3eZbrw1aB"}
    answer = await cluster.post("/webhooks/slack", *from_slack(challenge))
    assert (answer.status, answer.json) == (200, {"challenge": "3eZbrw1aB"})
    assert (await cluster.post("/webhooks/slack", challenge)).status == 401
    assert (await cluster.post("/webhooks/slack", *from_slack(message("x"), 600))).status == 401
    for text, age_s in (("one", 9), ("twö", 5), ("one", 1), ("three", 0)):  # With a retry.
        assert (
            await cluster.post("/webhooks/slack", *from_slack(message(text), age_s))
        ).status == 202
    (result,) = await cluster.replies(at_least=1)
    assert [call.prompt for call in provider.calls] == ["one;twö;three;"]
    assert result["source"]["context"] == {"channel": "C1"}
    ended = sorted(result for _, result in await outcomes(cluster, "slack", 4))
    assert ended == ["called", "duplicate", "joined", "joined"]

    path, at = "/webhooks/crm?portal=1", str(int(time.time() * 1000))
    body = '[{"eventId": 1, "text": "naïve {{ 1 }}"},\r\n{"eventId": 2, "text": "b"}]'
    proof = Signature.get_signature(SECRET, body, "v3", cluster.url + path, "POST", at)
    headers = {"x-hubspot-signature-v3": proof, "x-hubspot-request-timestamp": at}
    assert (await cluster.post(path, body, headers)).json["accepted"] == 2
    assert (await cluster.post(path + "2", body, headers)).status == 401
    assert (await cluster.post(path, body + " ", headers)).status == 401


def test_zendesk_signs_its_timestamp_and_then_the_body(monkeypatch):
    """Zendesk has no library and prints no signature. This is its test secret and its formula:

    printf %s "$TIMESTAMP$BODY" | openssl dgst -sha256 -hmac "$SECRET" -binary | base64
    """
    monkeypatch.setenv("HOOK_SECRET", "dGhpc19zZWNyZXRfaXNfZm9yX3Rlc3Rpbmdfb25seQ==")
    body, at = b'{"ticket":{"id":35436}}', 1_616_648_967
    headers = {
        "x-zendesk-webhook-signature-timestamp": "2021-03-25T05:09:27Z",
        "x-zendesk-webhook-signature": "SI9g6lzKBJgXNoi/XZIjI3YFiJEqf6r6kgyKCnTgoLw=",
    }
    assert accepts({"scheme": "zendesk"}, headers, body, now=at)
    assert not accepts({"scheme": "zendesk"}, headers, body + b" ", now=at)
    assert not accepts({"scheme": "zendesk"}, headers, body, now=at + 301)


@pytest.mark.parametrize("signed", ["{{ timestamp }}", "{{ body }}", "{{ body }}{{ payload }}"])
def test_a_signed_text_that_would_prove_too_little_stops_start_up(signed):
    with pytest.raises(SetupError, match=r"webhooks\.w\.signed"):
        sender_for("w", Webhook(**hook(**HUBSPOT | {"signed": signed})))
