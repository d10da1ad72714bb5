"""What Anthropic's errors and headers say about waiting and quotas."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from email.utils import parsedate_to_datetime

from ...bodies.fingerprint import Json
from ..refusals import (
    HARMLESS_OUTPUT_TOKENS,
    HARMLESS_PROMPT,
    HarmlessRequest,
    RateHeaders,
    RefusalReader,
    number,
)
from ..values import obj, text_of
from .generation import Messages

ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    504: "timeout_error",
    529: "overloaded_error",
}
_STATUSES = {name: status for status, name in ERROR_TYPES.items()}


class AnthropicRefusals(RefusalReader):
    rate_headers = tuple(
        RateHeaders(
            unit=unit,
            limit=f"anthropic-ratelimit-{unit}-limit",
            remaining=f"anthropic-ratelimit-{unit}-remaining",
        )
        for unit in ("requests", "tokens")
    )

    def status_of(self, error: Json) -> int | None:
        return _STATUSES.get(text_of(error.get("type")))

    def quota_is_spent(self, error: Json) -> bool:
        return obj(error.get("details")).get("error_code") == "enforced_spend_limit_reached"

    def harmless_request(self, *, path: str, refused: Json) -> HarmlessRequest | None:
        messages = [{"role": "user", "content": HARMLESS_PROMPT}]
        cap = {"max_tokens": HARMLESS_OUTPUT_TOKENS} if path == Messages.path else {}
        body = {"model": refused.get("model"), "messages": messages, **cap}
        return HarmlessRequest(path=path, body=body)

    def resets_s(self, headers: Mapping[str, str]) -> list[float]:
        waits_s: list[float] = []
        for unit in ("requests", "tokens", "input-tokens", "output-tokens"):
            if number(headers.get(f"anthropic-ratelimit-{unit}-remaining")) == 0:
                # Both times are by the provider's clock.
                with suppress(KeyError, TypeError, ValueError, OverflowError):
                    reset = datetime.fromisoformat(headers[f"anthropic-ratelimit-{unit}-reset"])
                    wait = reset - parsedate_to_datetime(headers["date"])
                    waits_s.append(max(0, wait.total_seconds()))
        return waits_s
