"""How an attempt ends if it may have changed state at the provider: so that nothing repeats it."""

from __future__ import annotations

from ..schemas.errors import fault
from .call import Result


def make_final(result: Result, *, declared: bool, accepted: bool, stream: bool) -> None:
    """For a request that `declared` a change of state, or whose answer shows one.

    `accepted`: the provider's status was 2xx. After that no error proves that nothing ran.
    """
    answer = result.answer
    answer.reusable = False
    if answer.error is None:
        return
    if not accepted and result.kind != "failed" and answer.error.code != "internal":
        return  # It was turned down, or never sent.
    result.may_have_acted = True
    server_error = not accepted and result.status >= 500
    if declared and (server_error or result.kind == "violated"):
        return  # These are kept under their own codes, and never redriven unasked.
    why = f"{answer.error.message}. The call may have changed state, so it is not sent again"
    answer.error = fault("outcome_unknown", why)
    if accepted:
        # Some SDKs retry any 429 or 5xx, so the provider's own report keeps its own status.
        # But a client that expects a stream would take that for an empty success.
        as_sent = answer.body and not stream
        answer.http_status = result.status if as_sent else answer.error.http_status
