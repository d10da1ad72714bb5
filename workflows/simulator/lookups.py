"""Reads and answers moderations and reranks."""

import orjson

from .answers import floats_for, tokens_in
from .call import Call, Json

ENDPOINTS = ("moderations", "rerank")


def score_for(query: str, document: str) -> float:
    """How well a document is said to answer a query."""
    return abs(floats_for(f"{query} {document}", 1)[0]) * 32


def read(call: Call, dimensions: int, max_inputs: int) -> None:
    body = call.body
    if call.endpoint == "moderations":
        call.model = call.model or body.get("model", "omni-moderation-latest")
        call.prompt = orjson.dumps(body["input"]).decode()
    else:
        call.model, call.prompt = body["model"], body["query"]
        call.prompt_tokens = sum(tokens_in(call.prompt + each) for each in body["documents"])


def answer(call: Call) -> Json:
    if call.endpoint == "moderations":
        result: Json = {"flagged": "attack" in call.prompt, "categories": {}, "category_scores": {}}
        return {"id": f"modr-{call.id}", "model": call.model, "results": [result]}
    results = [
        {"index": index, "relevance_score": score_for(call.prompt, document)}
        for index, document in enumerate(call.body["documents"])
    ]
    results.sort(key=lambda each: -each["relevance_score"])
    usage = {"total_tokens": call.prompt_tokens}
    return {"id": call.id, "results": results[: call.body.get("top_n")], "usage": usage}
