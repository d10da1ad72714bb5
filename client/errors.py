"""What the Python client raises.

CarpoolError
├── InvalidRequest   the same request would be refused again
├── ProviderError    the provider refused it, or gave no usable answer
├── Expired          its deadline passed
├── Shed             too many requests wait for the same answer
├── Cancelled        its job was cancelled
└── Unavailable      Kafka or Carpool cannot be reached
"""

from __future__ import annotations

from ..schemas.errors import Fault
from ..schemas.events.public import Reply


class CarpoolError(Exception):
    def __init__(self, why: Fault, reply: Reply | None = None) -> None:
        super().__init__(why.message)
        self.code, self.retryable, self.retry_after_s = why.code, why.retryable, why.retry_after_s
        self.http_status = (reply and reply.http_status) or why.http_status
        # The provider's own error, if it sent one.
        self.body: object = reply and (reply.body if reply.text is None else reply.text)


class InvalidRequest(CarpoolError): ...


class ProviderError(CarpoolError): ...


class Expired(CarpoolError): ...


class Shed(CarpoolError): ...


class Cancelled(CarpoolError): ...


class Unavailable(CarpoolError): ...


_BY_CODE = {"expired": Expired, "shed": Shed, "cancelled": Cancelled, "unavailable": Unavailable}


def error_for(why: Fault, reply: Reply | None = None) -> CarpoolError:
    usual = InvalidRequest if why.http_status < 429 else ProviderError
    return _BY_CODE.get(why.code, usual)(why, reply)
