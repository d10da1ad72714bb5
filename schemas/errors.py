"""Carpool's own errors, as callers see them."""

from __future__ import annotations

import msgspec
from pydantic import ValidationError

# Each code's HTTP status, and whether the same request may succeed if it is sent again.
CODES: dict[str, tuple[int, bool]] = {
    "invalid_request": (400, False),
    "unauthorized": (401, False),
    "budget_exhausted": (402, False),
    "forbidden": (403, False),
    "not_found": (404, False),
    "method_not_allowed": (405, False),
    "model_not_found": (404, False),
    "request_timeout": (408, True),
    "cancelled": (410, False),
    "too_large": (413, False),
    "idempotency_conflict": (422, False),
    "rate_limited": (429, True),
    "quota_exhausted": (429, False),
    "internal": (500, False),
    "lost": (500, True),
    "provider_error": (502, True),
    "provider_auth": (502, False),
    "provider_unavailable": (502, True),
    "bad_answer": (502, True),
    "contract_violation": (502, False),
    "stream_broken": (502, True),
    "outcome_unknown": (502, False),
    "shed": (503, True),
    "unavailable": (503, True),
    "expired": (504, True),
}


class Fault(msgspec.Struct, omit_defaults=True, frozen=True, gc=False):
    """Why a request has no answer. It goes to audit, so it never quotes a prompt or answer."""

    code: str
    message: str
    retryable: bool
    retry_after_s: float | None = None

    @property
    def http_status(self) -> int:
        return CODES.get(self.code, CODES["internal"])[0]

    @property
    def status(self) -> str:
        """The `status` of a reply that carries this fault."""
        return self.code if self.code in ("expired", "shed", "cancelled") else "error"


def fault(code: str, message: str, retry_after_s: float | None = None) -> Fault:
    """A fault that is retryable if its code is."""
    _, retryable = CODES[code]
    return Fault(code=code, message=message, retryable=retryable, retry_after_s=retry_after_s)


class Refusal(Exception):
    """A request that Carpool will not serve."""

    def __init__(self, code: str, message: str, retry_after_s: float | None = None) -> None:
        super().__init__(message)
        self.fault = fault(code, message, retry_after_s)

    @classmethod
    def of(cls, why: Fault) -> Refusal:
        return cls(why.code, why.message, why.retry_after_s)


CONFLICT = fault("idempotency_conflict", "This key was already used for another request")


def body_too_large(max_bytes: int) -> Refusal:
    return Refusal("too_large", f"The body is over {max_bytes >> 20} MiB")


def describe(error: ValidationError) -> str:
    """Name each invalid field and its problem, without the values: they may be secrets."""
    problems: list[str] = []
    for problem in error.errors(include_input=False, include_url=False)[:10]:
        where = ".".join(str(step)[:80] for step in problem["loc"])
        what = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "extra_forbidden":
            what = "unknown name"
        problems.append(f"{where}: {what}" if where else what)
    return "; ".join(problems)
