"""How each kind of sender proves itself, and where it names its deliveries and events."""

from __future__ import annotations

import hmac
from base64 import b64encode
from collections.abc import Mapping
from hashlib import sha256
from typing import NamedTuple
from urllib.parse import urlsplit

from standardwebhooks import Webhook as Signer

from ...schemas.dialects.values import obj
from ...schemas.errors import Refusal
from ...schemas.settings.environment import Secret, SetupError
from ...schemas.settings.signing import standard_key
from ...schemas.settings.sources import Webhook
from ...schemas.sources.payloads import number_of
from ...schemas.sources.rendering import clean, type_of
from ...schemas.sources.templates import NAMES, Template

Headers = Mapping[str, str]

# No time in seconds is this large before the year 5000, so such a one is in milliseconds.
_MILLISECONDS = 10**11
_SIGNABLE = ("body", "timestamp", "method", "url", "path", "headers")


class Claim(NamedTuple):
    """What a delivery's headers say about its body."""

    proofs: list[str]  # Any one may match.
    signed: str = ""  # The text that was signed ahead of the body.
    timestamp: str | None = None


class Sender:
    """The `hmac` scheme. The others differ from it in a step or two."""

    id_headers: tuple[str, ...] = ("webhook-id", "idempotency-key")
    id_field: str | None = None
    event_header: str | None = None
    signs_id = False  # Its id cannot be changed by whoever replays a delivery.
    vouches_for_headers = False  # Nor can any header at all.

    def __init__(
        self, hook: Webhook, secrets: list[Secret], signed: Template | None = None
    ) -> None:
        self._hook, self._signed = hook, signed
        self.signs_url = bool(signed and signed.reads & {"url", "path"})
        self.header = hook.header or ""
        self._keys = [self._key(secret) for secret in secrets]

    def verify(self, headers: Headers, body: bytes, now: float, url: str = "") -> None:
        """Raises Refusal unless a holder of one of the secrets sent this body lately."""
        claim = self._claim(headers)
        signed = self._signed_text(claim, headers, body, url)
        proofs = [_raw(proof) for proof in claim.proofs]
        expected = (self._proof(key, signed) for key in self._keys)
        if not any(self._same(right, proof) for right in expected for proof in proofs):
            raise Refusal("unauthorized", f"The {self.header} header matches no secret")
        if claim.timestamp is not None:
            at = number_of(claim.timestamp) or 0
            per_s = 1000 if at > _MILLISECONDS else 1
            tolerance_s = self._hook.tolerance_s
            if not (now - tolerance_s) * per_s <= at <= (now + tolerance_s) * per_s:
                why = f"The signature's timestamp is not within {tolerance_s:g} s of now"
                raise Refusal("unauthorized", why)

    def _signed_text(self, claim: Claim, headers: Headers, body: bytes, url: str) -> bytes:
        if not self._signed:
            return _raw(claim.signed) + body
        variables = {
            "body": body.decode(errors="surrogateescape"),
            "timestamp": claim.timestamp,
            "method": "POST",
            "url": url,
            "path": urlsplit(url)._replace(scheme="", netloc="").geturl(),
            "headers": {name.lower(): value for name, value in headers.items()},
        }
        try:
            return _raw(self._signed(variables))
        except Refusal as refusal:
            raise Refusal("unauthorized", f"The signed text cannot be made: {refusal}") from None

    def event_in(self, payload: object) -> str:
        """The event's name, if no header has it."""
        return type_of(payload)

    def answer_challenge_in(self, payload: object) -> dict[str, str] | None:
        """The response's body, if this verified payload is only a check of the endpoint."""
        return None

    def answer_challenge(self, headers: Headers) -> dict[str, str] | None:
        """The response's headers, if this is no delivery but a check of the endpoint."""
        return None

    def delivery_id(self, headers: Headers) -> str:
        for name in self.id_headers:
            if found := headers.get(name):
                return found
        return ""

    def _key(self, secret: Secret) -> bytes:
        return _raw(secret.read())

    def _claim(self, headers: Headers) -> Claim:
        proof = _required(headers, self.header).removeprefix(self._hook.prefix)
        proofs = [proof.lower() if self._hook.encoding == "hex" else proof]
        if not self._hook.timestamp_header:
            return Claim(proofs)
        timestamp = _required(headers, self._hook.timestamp_header)
        return Claim(proofs=proofs, signed=f"{timestamp}.", timestamp=timestamp)

    def _proof(self, key: bytes, signed: bytes) -> bytes:
        digest = hmac.digest(key, signed, self._hook.algorithm)
        return digest.hex().encode() if self._hook.encoding == "hex" else b64encode(digest)

    def _same(self, right: bytes, proof: bytes) -> bool:
        return hmac.compare_digest(right, proof)


class GitHub(Sender):
    id_headers = ("x-github-delivery",)
    event_header = "x-github-event"


class Shopify(Sender):
    id_headers = ("x-shopify-webhook-id", "x-shopify-event-id")
    event_header = "x-shopify-topic"


class Stripe(Sender):
    id_headers = ()
    id_field = "id"
    signs_id = True

    def _claim(self, headers: Headers) -> Claim:
        items = [item.strip().partition("=") for item in _required(headers, self.header).split(",")]
        timestamp = next((value for name, _, value in items if name == "t"), "")
        proofs = [value for name, _, value in items if name == "v1"]
        return Claim(proofs=proofs, signed=f"{timestamp}.", timestamp=timestamp)


class Slack(Sender):
    """The Events API. A retry has a new timestamp and the same `event_id`."""

    id_headers = ()
    id_field = "event_id"
    signs_id = True

    def event_in(self, payload: object) -> str:
        return type_of(obj(payload).get("event")) or type_of(payload)

    def answer_challenge_in(self, payload: object) -> dict[str, str] | None:
        if type_of(payload) != "url_verification":
            return None
        return {"challenge": clean(str(obj(payload).get("challenge", "")))}

    def _claim(self, headers: Headers) -> Claim:
        claim = super()._claim(headers)
        return claim._replace(signed=f"v0:{claim.timestamp}:")


class Zendesk(Sender):
    """A trigger's payload is whatever its author wrote, so no field of it is taken for an id."""

    id_headers = ("x-zendesk-webhook-invocation-id",)

    def _claim(self, headers: Headers) -> Claim:
        claim = super()._claim(headers)
        return claim._replace(signed=claim.timestamp or "")


class Standard(Sender):
    """Standard Webhooks, and Svix, which has other names for the same headers."""

    id_headers = ("webhook-id", "svix-id")
    signs_id = True

    def answer_challenge(self, headers: Headers) -> dict[str, str] | None:
        challenge = headers.get("webhook-challenge")
        if not challenge or not challenge.isascii():
            return None
        response = Signer(self._keys[0]).endpoint_verification_response(challenge)
        return {"webhook-challenge-response": response}

    def _key(self, secret: Secret) -> bytes:
        return standard_key(secret)

    def _claim(self, headers: Headers) -> Claim:
        family = "svix" if "svix-id" in headers and "webhook-id" not in headers else "webhook"
        signatures, message_id, timestamp = (
            _required(headers, f"{family}-{name}") for name in ("signature", "id", "timestamp")
        )
        proofs = [each.removeprefix("v1,") for each in signatures.split() if each.startswith("v1,")]
        return Claim(proofs=proofs, signed=f"{message_id}.{timestamp}.", timestamp=timestamp)


class Token(Sender):
    """The secret itself travels with each delivery, so whoever can replay one can forge any."""

    vouches_for_headers = True

    def _claim(self, headers: Headers) -> Claim:
        return Claim([_required(headers, self.header).removeprefix(self._hook.prefix).strip()])

    def _proof(self, key: bytes, signed: bytes) -> bytes:
        return key

    def _same(self, right: bytes, proof: bytes) -> bool:
        # Hashed first, so that the time taken does not give away the secret's length.
        return hmac.compare_digest(sha256(right).digest(), sha256(proof).digest())


class GitLab(Token):
    event_header = "x-gitlab-event"


# Each scheme's class, and the settings it overrides. `Webhook.scheme` lists the same names.
SCHEMES: dict[str, tuple[type[Sender], dict[str, str]]] = {
    "hmac": (Sender, {}),
    "token": (Token, {}),
    "github": (GitHub, {"header": "x-hub-signature-256", "prefix": "sha256="}),
    "gitlab": (GitLab, {"header": "x-gitlab-token"}),
    "shopify": (Shopify, {"header": "x-shopify-hmac-sha256", "encoding": "base64"}),
    "slack": (
        Slack,
        {
            "header": "x-slack-signature",
            "prefix": "v0=",
            "timestamp_header": "x-slack-request-timestamp",
        },
    ),
    "zendesk": (
        Zendesk,
        {
            "header": "x-zendesk-webhook-signature",
            "encoding": "base64",
            "timestamp_header": "x-zendesk-webhook-signature-timestamp",
        },
    ),
    "standard": (Standard, {"header": "webhook-signature", "encoding": "base64"}),
    "stripe": (Stripe, {"header": "stripe-signature"}),
}


def sender_for(name: str, hook: Webhook) -> Sender:
    """Raises SetupError if a secret is missing or unusable."""
    kind, fixed = SCHEMES[hook.scheme]
    return kind(hook.model_copy(update=fixed), hook.secrets(name), _signed_template(name, hook))


def _signed_template(name: str, hook: Webhook) -> Template | None:
    if not hook.signed:
        return None
    setting = f"webhooks.{name}.signed"
    template = Template(setting, hook.signed, NAMES, variables=_SIGNABLE)
    if "body" not in template.reads:
        raise SetupError(f"{setting} must have {{{{ body }}}}, or any body would pass")
    if ("timestamp" in template.reads) != bool(hook.timestamp_header):
        raise SetupError(
            f"{setting} must have {{{{ timestamp }}}} just when timestamp_header is set"
        )
    return template


def _required(headers: Headers, name: str) -> str:
    if value := headers.get(name):
        return value
    raise Refusal("unauthorized", f"The {name} header is missing")


def _raw(text: str) -> bytes:
    """The bytes that a header or variable was decoded from."""
    return text.encode(errors="surrogateescape")
