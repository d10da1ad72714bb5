"""The results of attempts that failed, in Carpool's words or in the provider's."""

from __future__ import annotations

import time

import msgspec

from ...schemas.dialects.values import error_in
from ...schemas.errors import Fault, fault
from ...schemas.stored.answer import Answer, failed
from ..call import Kind, Result
from . import signals
from .http import Response

UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


class Failures:
    """Those of one route."""

    def __init__(self, *, route: str, key: str | None) -> None:
        self._route, self._key = route, key

    def own(self, kind: Kind, code: str, what: str) -> Result:
        """A failure in Carpool's words. `what` completes "The route <name> ..."."""
        return Result(kind=kind, answer=failed(fault(code, f"The route {self._route} {what}")))

    def without_key(self, body: bytes) -> bytes:
        if self._key and len(self._key) >= 8:  # A placeholder such as "x" is everywhere.
            return body.replace(self._key.encode(), b"[redacted]")
        return body

    def refused(self, response: Response, body: bytes) -> Result:
        """The provider's own error, to be passed on without the route's key."""
        error = error_in(body)
        status = response.status if response.status >= 300 else signals.status_of(error)
        if signals.is_our_key(status, error):
            what = f"refused Carpool's call with HTTP {status}; check its key and permissions"
            return self.own("rejected", "provider_auth", what)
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
        return Result(kind=kind, answer=answer, wait_s=wait_s)


def _answer(body: bytes, status: int, content_type: str) -> Answer:
    """An error body as an answer: JSON if it is that, or else text."""
    try:
        if isinstance(msgspec.json.decode(body), dict | list):
            return Answer(v=1, form="json", http_status=status, body=one_line(body))
    except UNREADABLE:
        pass
    if "json" in content_type or not (content_type.isascii() and content_type.isprintable()):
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
