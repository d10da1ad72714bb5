"""What Gemini's errors say about waiting, quotas and keys."""

from __future__ import annotations

import re

from ...bodies.fingerprint import Json
from ..refusals import (
    HARMLESS_OUTPUT_TOKENS,
    HARMLESS_PROMPT,
    HarmlessRequest,
    RefusalReader,
    duration_s,
    message_of,
)
from ..values import objs, text_of

_NO_QUOTA = re.compile(r"limit: 0\b|credits are depleted")


class GeminiRefusals(RefusalReader):
    def quota_is_spent(self, error: Json) -> bool:
        quota_ids = [
            text_of(violation.get("quotaId"))
            for detail in objs(error.get("details"))
            for violation in objs(detail.get("violations"))
        ]
        daily = any("PerDay" in name or "Daily" in name for name in quota_ids)
        return daily or _NO_QUOTA.search(message_of(error)) is not None

    def blames_key(self, error: Json) -> bool:
        return any(each.get("reason") == "API_KEY_INVALID" for each in objs(error.get("details")))

    def harmless_request(self, *, path: str, refused: Json) -> HarmlessRequest | None:
        if path.endswith(":countTokens"):
            return None
        if "contents" not in refused:
            text = {"content": {"parts": [{"text": HARMLESS_PROMPT}]}}
            body = {"requests": [text]} if "requests" in refused else text
            return HarmlessRequest(path=path, body=body)
        body = {
            "contents": [{"role": "user", "parts": [{"text": HARMLESS_PROMPT}]}],
            "generationConfig": {"maxOutputTokens": HARMLESS_OUTPUT_TOKENS},
        }
        return HarmlessRequest(path=path.replace(":streamGenerate", ":generate"), body=body)

    def waits_s(self, error: Json) -> list[float]:
        delays = [text_of(detail.get("retryDelay")) for detail in objs(error.get("details"))]
        return [duration_s(delay) for delay in delays if delay]
