"""The results of attempts that failed, in Carpool's words or in the provider's."""

from __future__ import annotations

import json
import re
import time
from urllib.parse import quote

import msgspec

from ...schemas.bodies.lenient import JSON_TYPE, UNREADABLE
from ...schemas.dialects.values import error_in
from ...schemas.errors import Fault, fault
from ...schemas.stored.answer import Answer, failed
from ..call import Kind, Result
from . import signals
from .http import Response

_REDACTED = b"[redacted]"
_MIN_KEY_CHARS = 8  # A placeholder such as "x" is everywhere.
_MASK = rb"(?:\*{2,200}|\.{3}|\xe2\x80\xa6|\\u2026)"


class Failures:
    """Those of one route."""

    def __init__(self, *, route: str, key: str | None) -> None:
        self._route, self._key = route, key

    def own(self, kind: Kind, code: str, what: str) -> Result:
        """A failure in Carpool's words. `what` completes "The route <name> ..."."""
        return Result(kind=kind, answer=failed(fault(code, f"The route {self._route} {what}")))

    def without_key(self, body: bytes) -> bytes:
        if self._key and len(self._key) >= _MIN_KEY_CHARS:
            return _without_key(body, self._key.encode())
        return body

    def refused(self, response: Response, body: bytes) -> Result:
        """The provider's own error, to be passed on without the route's key."""
        error = error_in(body)
        status = response.status if response.status >= 300 else signals.status_of(error)
        if signals.is_our_key(status, error):
            return Result(kind="rejected", answer=key_refused(route=self._route, status=status))
        if status < 400:
            return self.own("rejected", "bad_answer", "redirects elsewhere; check base_url")
        kind, wait_s = signals.classify(status, response.headers, error, time.time())
        body = self.without_key(body)
        answer = _answer(body, status, response.headers.get("content-type", "text/plain"))
        why = f"The route {self._route} answered HTTP {status}"
        if status != response.status:
            why = f"The route {self._route} reported an error that stands for HTTP {status}"
        answer.error = Fault(
            code="provider_error",
            message=why,
            retryable=kind in ("throttled", "failed"),
            retry_after_s=wait_s,
        )
        in_doubt = signals.is_in_doubt(status, kind, error)
        return Result(kind=kind, answer=answer, wait_s=wait_s, in_doubt=in_doubt)


def key_refused(*, route: str, status: int) -> Answer:
    why = f"refused Carpool's call with HTTP {status}; check its key and permissions"
    return failed(fault("provider_auth", f"The route {route} {why}"))


def _without_key(body: bytes, key: bytes) -> bytes:
    """Remove the key, also where it is escaped, cut short, or masked as in `sk-ab****wxyz`."""
    for spelling in (key, key.replace(b"/", b"\\/"), quote(key, safe="").encode()):
        body = body.replace(spelling, _REDACTED)

    def if_ours(found: re.Match[bytes]) -> bytes:
        return _REDACTED if key.startswith(found[1]) else found[0]

    body = re.sub(rb"(%b[\w-]{0,40})%b[\w-]*" % (re.escape(key[:3]), _MASK), if_ours, body)
    if key[-4:] in body:
        body = re.sub(rb"%b[\w-]{0,8}%b" % (_MASK, re.escape(key[-4:])), _REDACTED, body)
    return re.sub(rb"%b[\w-]*" % re.escape(key[:16]), _REDACTED, body)


def _is_loose_json(body: bytes) -> bool:
    """Whether SDKs would read it, as they do a lone surrogate or NaN, though msgspec does not."""
    try:
        return isinstance(json.loads(body.decode(errors="replace")), dict | list)
    except (ValueError, RecursionError):
        return False


def _answer(body: bytes, status: int, content_type: str) -> Answer:
    """An error body as an answer: JSON if it is that, or else text."""
    try:
        if isinstance(msgspec.json.decode(body), dict | list):
            return Answer(v=1, form="json", http_status=status, body=one_line(body))
    except UNREADABLE:
        pass
    if _is_loose_json(body):
        content_type = JSON_TYPE  # Carried as text, so that any reader takes the reply.
    elif "json" in content_type or not (content_type.isascii() and content_type.isprintable()):
        content_type = "text/plain"
    return Answer(
        v=1,
        form="text",
        http_status=status,
        body=body.decode(errors="replace").encode(),
        content_type=content_type,
    )


def one_line(body: bytes) -> bytes:
    """A reply must be one line for tools such as kcat. In JSON, a line break is only layout."""
    return msgspec.json.format(body, indent=-1) if b"\n" in body else body.strip()
