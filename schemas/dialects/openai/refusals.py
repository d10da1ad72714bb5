"""Reading the refusals of OpenAI and the servers that copy it."""

from __future__ import annotations

import re
from collections.abc import Mapping

from ...bodies.fingerprint import Json
from ..refusals import (
    HARMLESS_OUTPUT_TOKENS,
    HARMLESS_PROMPT,
    HarmlessRequest,
    RateHeaders,
    RefusalReader,
    duration_s,
    message_of,
    number,
)
from ..values import obj, text_of

_NO_MONEY = {
    "insufficient_quota",
    "billing_not_active",
    "organization_usage_limit_exceeded",
}
_SIZES = re.compile(r"Limit:? (?P<limit>\d{1,18}),.{0,40}?Requested:? (?P<requested>\d{1,18})")


class OpenAIRefusals(RefusalReader):
    """Everything under `metadata` is OpenRouter's."""

    rate_headers = (
        RateHeaders(
            unit="requests",
            limit="x-ratelimit-limit-requests",
            remaining="x-ratelimit-remaining-requests",
            reset="x-ratelimit-reset-requests",
        ),
        RateHeaders(
            unit="tokens",
            limit="x-ratelimit-limit-tokens",
            remaining="x-ratelimit-remaining-tokens",
            reset="x-ratelimit-reset-tokens",
        ),
    )

    def status_of(self, error: Json) -> int | None:
        if error.get("code") == "rate_limit_exceeded" or self.quota_is_spent(error):
            return 429
        if "invalid" in f"{error.get('code')} {error.get('type')}":
            return 400
        return None

    def can_never_fit(self, status: int, error: Json) -> bool:
        if status >= 500:
            # llama.cpp reports an input that can never fit as a server error.
            return "too large to process" in message_of(error)
        if status == 402 and obj(error.get("metadata")).get("reason") == "weight_exceeds_budget":
            return True
        if status == 429 or (status == 402 and self.credit_is_only_held(error)):
            sizes = _SIZES.search(message_of(error))
            return sizes is not None and int(sizes["requested"]) > int(sizes["limit"])
        return False

    def quota_is_spent(self, error: Json) -> bool:
        names = error.get("type"), error.get("code")
        return any(text_of(name) in _NO_MONEY for name in names)

    def credit_is_only_held(self, error: Json) -> bool:
        return obj(error.get("metadata")).get("limit_source") == "openrouter_in_flight_budget"

    def blames_prompt(self, error: Json) -> bool:
        return "flagged_input" in obj(error.get("metadata"))

    def harmless_request(self, *, path: str, refused: Json) -> HarmlessRequest | None:
        model = {"model": refused.get("model")}
        if path.endswith("/embeddings"):
            return HarmlessRequest(path=path, body=model | {"input": [HARMLESS_PROMPT]})
        if path == "/v1/completions":
            body = model | {"prompt": HARMLESS_PROMPT, "max_tokens": HARMLESS_OUTPUT_TOKENS}
            return HarmlessRequest(path=path, body=body)
        if path.endswith("/responses"):
            cap = {"max_output_tokens": HARMLESS_OUTPUT_TOKENS}
            body = model | cap | {"input": HARMLESS_PROMPT, "store": False}
            return HarmlessRequest(path=path, body=body)
        if path.endswith("/chat/completions"):
            # Some models take only the newer name, and some servers only the older.
            name = "max_completion_tokens" if "max_completion_tokens" in refused else "max_tokens"
            messages = [{"role": "user", "content": HARMLESS_PROMPT}]
            body = model | {"messages": messages, name: HARMLESS_OUTPUT_TOKENS}
            return HarmlessRequest(path=path, body=body)
        return None

    def resets_s(self, headers: Mapping[str, str]) -> list[float]:
        return [
            duration_s(headers.get(names.reset, ""))
            for names in self.rate_headers
            if number(headers.get(names.remaining)) == 0
        ]
