"""Prompt caches, by providers' documented rules. A prefix is readable once an answer begins."""

import hashlib
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal

from .call import Call

# `automatic`: OpenAI before GPT-5.6. `breakpoints`: OpenAI since. `markers`: Anthropic.
# `implicit`: Gemini. `repeated`: DeepSeek, which stores what two requests have shared.
Rules = Literal["none", "automatic", "breakpoints", "markers", "implicit", "repeated"]

_MARKERS = {"breakpoints": "prompt_cache_breakpoint", "markers": "cache_control"}
_STEP_CHARS = 4 * 128
_KEPT_S = 300
_MAX_MARKERS, _LOOK_BACK = 4, 20


def _blocks(call: Call) -> list[dict[str, Any]]:
    body = call.body
    if call.dialect == "gemini":
        turns: list[Any] = [body.get("systemInstruction") or {"parts": []}, *body["contents"]]
        return [part for turn in turns for part in turn["parts"]]
    given = body.get("messages") or body.get("input") or body.get("prompt")
    contents: list[Any] = (
        [given] if isinstance(given, str) else [turn.get("content") for turn in given]
    )
    blocks: list[dict[str, Any]] = []
    for content in (body.get("system"), body.get("instructions"), *contents):
        blocks += [{"text": content}] if isinstance(content, str) else content or []
    return blocks


@dataclass
class PromptCache:
    _used_at: dict[bytes, float] = field(default_factory=dict[bytes, float])
    _sightings: Counter[bytes] = field(default_factory=Counter[bytes])

    def read(self, call: Call, rules: Rules, now: float, *, misses: bool) -> list[bytes]:
        """Set the call's cached and written tokens. Returns what to `store` once it is answered.

        Raises ValueError if the provider would refuse its markers.
        """
        if rules == "none" or call.inputs or not call.text:
            return []
        blocks, marker = _blocks(call), _MARKERS.get(rules)
        if not marker and any("prompt_cache_breakpoint" in block for block in blocks):
            raise ValueError("prompt_cache_breakpoint is not supported on this model")
        texts = [block.get("text", "") for block in blocks]
        if marker:
            marked = [index for index, block in enumerate(blocks) if marker in block]
            marked += [len(blocks) - 1] * (rules == "breakpoints")
            if len(marked) > _MAX_MARKERS:
                raise ValueError(f"A maximum of {_MAX_MARKERS} blocks may be marked")
            sought = {n for last in marked for n in range(max(0, last - _LOOK_BACK), last + 1)}
        else:
            whole = "".join(texts)
            texts = [
                whole[n - _STEP_CHARS : n] for n in range(_STEP_CHARS, len(whole), _STEP_CHARS)
            ]
            sought = marked = range(len(texts))
        prefixes = self._prefixes(call, texts, min_tokens=4096 if rules == "implicit" else 1024)
        found = [prefixes[n] for n in sought if n in prefixes]
        hits = [tokens for key, tokens in found if now - self._used_at.get(key, -1e9) < _KEPT_S]
        call.cached_tokens = 0 if misses else max(hits, default=0)
        kept = [prefixes[n] for n in marked if n in prefixes]
        if marker and kept:
            call.written_tokens = max(0, kept[-1][1] - call.cached_tokens)
        return [key for key, _ in kept]

    def store(self, keys: list[bytes], rules: Rules, now: float) -> None:
        self._sightings.update(keys if rules == "repeated" else ())
        for key in keys:
            if rules != "repeated" or self._sightings[key] > 1:
                self._used_at[key] = now

    def _prefixes(
        self, call: Call, texts: list[str], *, min_tokens: int
    ) -> dict[int, tuple[bytes, int]]:
        """The hash and the tokens up to each text's end, where those are enough to cache."""
        hashed = hashlib.sha256(
            f"{call.model} {call.tier} {call.body.get('prompt_cache_key')}".encode()
        )
        prefixes: dict[int, tuple[bytes, int]] = {}
        chars = 0
        for index, text in enumerate(texts):
            hashed.update(text.encode())
            chars += len(text)
            if chars // 4 >= min_tokens:
                prefixes[index] = hashed.digest(), chars // 4
        return prefixes
