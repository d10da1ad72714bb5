"""Each scheme against published examples, and against headers that are wrong in every way."""

import hmac
from base64 import b64encode

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from carpool.gateway.webhooks.senders import sender_for
from carpool.schemas.errors import Refusal
from carpool.schemas.settings.sources import Webhook
from tests.rigs.webhooks import SCHEMES, SECRET, hook, signed

NOW = 1_800_000_000
BODY = '{"text": "naïve"}'.encode()
OTHER = "whsec_" + b64encode(b"another secret").decode()
TIMED = ("standard", "stripe", "hmac")


class Headers(dict):
    def get(self, name, default=None):
        return super().get(name.lower(), default)


def accepts(options, headers, body=BODY, now=NOW):
    try:
        sender_for("w", Webhook(**hook(**options))).verify(Headers(headers), body, now)
    except Refusal as refusal:
        assert refusal.fault.http_status == 401
        assert SECRET not in str(refusal)
        return False
    return True


JEFE = "Jefe", b"what do ya want for nothing?"
RFC_4231 = "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843"
PUBLISHED = {
    "GitHub's guide": (
        {"scheme": "github"},
        *("It's a Secret to Everybody", b"Hello, World!"),
        {
            "x-hub-signature-256": "sha256="
            "757107ea0eb2509fc211221cce984b8a37570b6d7586c22c46f4379c8b043e17"
        },
    ),
    "Standard Webhooks": (
        {"scheme": "standard"},
        *("whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw", b'{"test": 2432232314}'),
        {
            "webhook-id": "msg_p5jXN8AQM9LWM0D4loKWxJek",
            "webhook-timestamp": "1614265330",
            "webhook-signature": "v1,g0hM9SsE+OTPJTGt/tmIKtSyZlE3uFJELVlNIOLJ1OE=",
        },
    ),
    "Svix's guide": (
        {"scheme": "standard"},
        *("whsec_plJ3nmyCDGBKInavdOK15jsl", b'{"event_type":"ping","data":{"success":true}}'),
        {
            "svix-id": "msg_loFOjxBNrRLzqYUf",
            "svix-timestamp": "1731705121",
            "svix-signature": "v1,rAvfW3dJ/X/qxhsaXPOyyCGmRKsaKWcsNccKXlIktD0=",
        },
    ),
    "RFC 4231, in capitals": (
        {"scheme": "hmac", "header": "x-proof"},
        *JEFE,
        {"x-proof": RFC_4231.upper()},
    ),
    "RFC 4231, as Shopify spells it": (
        {"scheme": "shopify"},
        *JEFE,
        {"x-shopify-hmac-sha256": b64encode(bytes.fromhex(RFC_4231)).decode()},
    ),
    "RFC 2202": (
        {"scheme": "hmac", "header": "x-proof", "algorithm": "sha1", "prefix": "sha1="},
        *JEFE,
        {"x-proof": "sha1=effcdf6ae5eb2fa2d27416d5f184df9c259a7c79"},
    ),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_example_verifies(name, monkeypatch):
    options, secret, body, headers = PUBLISHED[name]
    monkeypatch.setenv("HOOK_SECRET", secret)
    now = int(headers.get("webhook-timestamp") or headers.get("svix-timestamp") or NOW)
    assert accepts(options, headers, body, now)
    assert not accepts(options, headers, body + b" ", now)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_only_the_listed_secrets_are_accepted(scheme, monkeypatch):
    monkeypatch.setenv("NEW_SECRET", OTHER)
    old, new = (signed(scheme, BODY, at=NOW, secret=each) for each in (SECRET, OTHER))
    rotating = SCHEMES[scheme] | {"secret_env": ["NEW_SECRET", "HOOK_SECRET"]}

    assert [accepts(SCHEMES[scheme], each) for each in (old, new, {})] == [True, False, False]
    assert [accepts(rotating, each) for each in (old, new, {})] == [True, True, False]


@pytest.mark.parametrize("scheme", TIMED)
def test_a_signature_is_good_only_near_its_time(scheme):
    headers, options = signed(scheme, BODY, at=NOW), SCHEMES[scheme]
    found = [accepts(options, headers, now=NOW + late) for late in (-301, -299, 299, 301)]
    assert found == [False, True, True, False]
    assert accepts(options | {"tolerance_s": 400}, headers, now=NOW + 301)
    freshened = {name: value.replace(str(NOW), str(NOW + 301)) for name, value in headers.items()}
    assert not accepts(options, freshened, now=NOW + 301)


@pytest.mark.parametrize(
    ("timestamp", "fresh"),
    [
        *((f"{NOW}000", True), ("2027-01-15T08:00:00Z", True), ("2027-01-15T07:00:00Z", False)),
        *(("nan", False), ("inf", False), ("9" * 5000, False), ("soon", False)),
    ],
)
def test_a_signed_timestamp_may_be_in_milliseconds_or_a_date(timestamp, fresh):
    proof = hmac.new(SECRET.encode(), f"{timestamp}.".encode() + BODY, "sha256").hexdigest()
    assert accepts(SCHEMES["hmac"], {"x-time": timestamp, "x-proof": proof}) == fresh


def test_one_good_signature_among_several_is_enough_but_only_of_a_known_version():
    standard, stripe = (signed(name, BODY, at=NOW) for name in ("standard", "stripe"))
    for scheme, headers, name, others in (
        ("standard", standard, "webhook-signature", "v1a,AAAA v1,AAAA "),
        ("stripe", stripe, "stripe-signature", "v0=00,v1=00,"),
    ):
        assert accepts(SCHEMES[scheme], headers | {name: others + headers[name]})
        renamed = headers[name].replace("v1", "v0", 1)
        assert not accepts(SCHEMES[scheme], headers | {name: renamed})
    assert not accepts(SCHEMES["standard"], standard | {"webhook-id": "another"})


# The server hands over undecodable bytes as lone surrogates.
header_text = st.binary(max_size=40).map(lambda raw: raw.decode(errors="surrogateescape"))
pieces = st.sampled_from(["v1", ",", "=", " ", "t", ".", "sha256=", str(NOW), "Bearer ", "-", "٣"])
noise = st.lists(header_text | pieces, max_size=8).map("".join)


@pytest.mark.parametrize("scheme", SCHEMES)
@settings(max_examples=100, deadline=None, database=None)
@given(data=st.data())
def test_no_header_passes_or_crashes_without_the_secret(scheme, data):
    forged = signed(scheme, BODY, at=NOW, secret=OTHER)
    for name, value in forged.items():
        at = data.draw(st.integers(0, len(value)))
        spliced = noise.map(lambda more, at=at, value=value: value[:at] + more + value[at:])
        forged[name] = data.draw(st.just(value) | noise | spliced)
    assert not accepts(SCHEMES[scheme], forged)


@pytest.mark.parametrize("scheme", [name for name in SCHEMES if name not in ("gitlab", "token")])
@settings(max_examples=50, deadline=None, database=None)
@given(body=st.binary(), other=st.binary())
def test_a_signature_covers_exactly_its_own_bytes(scheme, body, other):
    headers = signed(scheme, body, at=NOW)
    assert accepts(SCHEMES[scheme], headers, body)
    assert accepts(SCHEMES[scheme], headers, other) == (other == body)
