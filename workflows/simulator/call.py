"""One request as the simulator saw it, with the answer that it is due."""

import os
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from email.message import Message
from email.parser import BytesParser
from functools import lru_cache
from typing import Any, Literal, cast

import orjson

from .answers import answer_for, tokens_in
from .instances import instance_of

Json = dict[str, Any]
Dialect = Literal["openai", "azure", "gemini", "gemini-openai", "anthropic"]

JSON_MODE: Json = {"type": "object", "properties": {"answer": {"type": "string"}}}
GEMINI_MAX_INPUTS = 100
_STREAM_PIECES = 4

_OPENAI = r"(?P<endpoint>chat/completions|embeddings|images/generations|models{})"
_OPENAI_ONLY = "|responses|responses/input_tokens|completions|moderations|rerank"
_ROUTES: list[tuple[Dialect, str]] = [
    ("openai", "/v1/" + _OPENAI.format(_OPENAI_ONLY)),
    ("openai", "/v2/(?P<endpoint>rerank)"),
    ("anthropic", "/v1/(?P<endpoint>messages|messages/count_tokens)"),
    ("azure", "/openai/(?:v1/|deployments/(?P<model>[^/]+)/)?" + _OPENAI.format(_OPENAI_ONLY)),
    ("gemini-openai", "/v1beta/openai/" + _OPENAI.format("")),
    ("gemini", "/v1beta/(?P<endpoint>models)"),
    (
        "gemini",
        "/v1(?:beta)?/models/(?P<model>.+):"
        "(?P<endpoint>(?:g|streamG)enerateContent|embedContent|batchEmbedContents|countTokens)",
    ),
]


@lru_cache(maxsize=1024)
def route(path: str) -> tuple[Dialect, str, str]:
    """The dialect, endpoint and model that a path names; the last two are empty if it has none."""
    for dialect, pattern in _ROUTES:
        if match := re.fullmatch(pattern, path):
            return dialect, match["endpoint"], match.groupdict().get("model") or ""
    if path.startswith("/openai/"):
        return "azure", "", ""
    return "gemini" if path.startswith("/v1beta/") or ":" in path else "openai", "", ""


@dataclass(slots=True, eq=False)
class Call:
    number: int  # From 1, in order of arrival.
    path: str
    query: Mapping[str, str]
    headers: Mapping[str, str] = field(repr=False)  # Case-insensitive.
    raw: bytes = field(repr=False)
    dialect: Dialect
    endpoint: str
    model: str
    method: str = "POST"
    id: str = field(default_factory=lambda: os.urandom(12).hex())
    started_at: float = field(default_factory=time.time)

    # Read from the request before the hook runs.
    body: Any = field(default=None, repr=False)  # None if it is not JSON.
    stream: bool = False
    prompt: str = ""
    inputs: list[str | list[int]] = field(default_factory=list[str | list[int]])
    # The dimensions and task type of each input.
    shapes: list[tuple[int, str | None]] = field(default_factory=list[tuple[int, str | None]])
    choices: int = 1
    text: str = ""  # The answer, or the arguments for `tool`.
    tool: str | None = None
    prompt_tokens: int = 0
    completion_tokens: int = 0

    # Set when it is admitted.
    cached_tokens: int = 0  # Of `prompt_tokens`.
    written_tokens: int = 0
    tier: str = ""  # `flex` or `batch`.

    # Set when the call ends; `status` stays None if the connection was lost before one was sent.
    status: int | None = None
    hung_up: bool = False
    ended_at: float | None = None

    def compose(self, turns: list[tuple[str, str]], *, sampled: bool, schema: Any = None) -> None:
        """Work out the answer to a conversation of (role, text) turns."""
        self.prompt = next((text for role, text in reversed(turns) if role == "user" and text), "")
        self.text = answer_for(self.prompt) + (f" #{self.number}" if sampled else "")
        if schema is not None:
            self.text = orjson.dumps(instance_of(schema, self.text)).decode()
        self.prompt_tokens = sum(tokens_in(text) for _, text in turns)
        self.completion_tokens = tokens_in(self.text) * self.choices

    def pieces(self) -> list[str]:
        """The answer as it is streamed."""
        cuts = [len(self.text) * i // _STREAM_PIECES for i in range(_STREAM_PIECES + 1)]
        return [self.text[cuts[i] : cuts[i + 1]] for i in range(_STREAM_PIECES)]

    @property
    def without_azure(self) -> tuple[str, str]:
        """Its dialect and path, with Azure's taken for OpenAI's."""
        path = re.sub("^/openai(/v1|/deployments/[^/]+)?", "/v1", self.path)
        return "openai" if self.dialect == "azure" else self.dialect, path

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


def form_of(call: Call) -> dict[str, bytes]:
    """The parts of a multipart body, by name."""
    head = f"content-type: {call.headers['content-type']}\r\n\r\n".encode()
    parts = cast(list[Message], BytesParser().parsebytes(head + call.raw).get_payload())
    return {
        str(part.get_param("name", header="content-disposition")): cast(
            bytes, part.get_payload(decode=True)
        )
        for part in parts
    }
