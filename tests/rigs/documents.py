"""Questions about long documents, in each API that has a prompt cache."""

import random
from functools import lru_cache
from typing import NamedTuple

from carpool.workflows.simulator import answer_for


class Api(NamedTuple):
    rules: str  # Of the simulator's cache.
    kind: str  # Of the route.
    model: str

    def route(self, url, **settings):
        return {"kind": self.kind, "base_url": url + "/v1" * (self.kind == "openai"), **settings}


APIS = {
    "OpenAI before 5.6": Api("automatic", "openai", "gpt-5.4"),
    "OpenAI since 5.6": Api("breakpoints", "openai", "gpt-5.6-sol"),
    "Anthropic": Api("markers", "anthropic", "claude-sonnet-5"),
    "Gemini": Api("implicit", "gemini", "gemini-3.5-flash"),
    "DeepSeek": Api("repeated", "openai", "deepseek-chat"),
}
NO_CACHE = Api("none", "openai", "sim-chat")
_WORDS = ("lease", "tenant", "notice", "clause", "deposit", "repair", "period", "the", "of", "and")


@lru_cache(maxsize=64)
def document(name, tokens=8000):
    words = random.Random(name).choices(_WORDS, k=tokens)
    return f"Document {name}. {' '.join(words)}"[: 4 * tokens]


def questions(documents, each, *, tokens=8000, seed=0):
    """Pairs of a document and a question, a document at a time.

    The simulator's answers are short, so the question has the cost that a real answer would add.
    """
    return [
        (document(f"{seed}-{number}", tokens), f"{seed}-{number}-{n}? {document(n, 640)}")
        for number in range(documents)
        for n in range(each)
    ]


def request_for(api, document, question):
    """Its URL and its body, with no cache marker."""
    if api.kind == "gemini":
        body = {
            "systemInstruction": {"parts": [{"text": document}]},
            "contents": [{"role": "user", "parts": [{"text": question}]}],
        }
        return f"/v1beta/models/{api.model}:generateContent", body
    asked = {"role": "user", "content": question}
    if api.kind == "anthropic":
        body = {"model": api.model, "max_tokens": 200, "system": document, "messages": [asked]}
        return "/v1/messages", body
    messages = [{"role": "system", "content": document}, asked]
    return "/v1/chat/completions", {"model": api.model, "messages": messages}


def answers(text, question):
    return answer_for(question) in text
