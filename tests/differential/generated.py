"""Seeded requests for text, each with the way in which its provider behaves."""

import json
from dataclasses import dataclass, field
from itertools import pairwise
from random import Random

CHAT, RESPONSES = "/v1/chat/completions", "/v1/responses"
GEMINI = "/v1beta/models/gemini-2.5-flash:"
# The provider puts the number of its call here, so that a cached answer shows.
SERIAL = "@serial@"
# Words that a provider might invent next.
_NEW = ["flux", "x_trace", "deliberation", "abort", "model_length", "insufficient_system_resource"]
_VALUES = [None, True, 0, -1.5, 2**70, "", "é😀", [], [1, "a", None], {"deep": [{"a": {}}]}]
_TEXTS = [
    "Plain.",
    "Zoë said “hi” 😀",
    "half \udcad a pair",
    "line\nbreak\u2028",
    "\0 data: [DONE]",
]
_COUNT = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
_NULLABLE = {
    "type": "object",
    "properties": {"n": {"type": "string", "nullable": True}},
    "required": ["n"],
    "additionalProperties": False,
}


@dataclass(kw_only=True)
class Case:
    name: str  # It is in the request, where the provider finds it.
    url: str
    body: dict
    stream: bool
    events: list  # The one answer, or each event of a stream.
    complete: bool = False  # It has a clean finish and some content.
    status: int = 200
    traits: list = field(default_factory=list)  # For the message of a failure.


def generate(seed):
    chance, name = Random(seed), f"case-{seed}-end"
    make = chance.choice([_chat, _chat, _responses, _gemini])
    case = make(chance, name, stream=chance.random() < 0.4)
    if chance.random() < 0.4:
        case.body |= _unknown(chance)
    if chance.random() < 0.12:
        _refuse(chance, case)
    return case


def _unknown(chance):
    return {chance.choice(_NEW): chance.choice(_VALUES) for _ in range(chance.randint(0, 2))}


def _pieces(chance, text):
    """As a provider that counts in UTF-16 cuts it, which may be inside an emoji."""
    units = text.encode("utf-16-le", "surrogatepass")
    cuts = sorted({0, len(units), *(2 * chance.randint(0, len(units) // 2) for _ in range(3))})
    parts = pairwise(cuts)
    return [units[start:end].decode("utf-16-le", "surrogatepass") for start, end in parts]


def _refuse(chance, case):
    case.status = chance.choice([400, 402, 403, 404, 409, 413, 418, 422, 451, 500])
    error = {"message": f"Not {case.name}: {chance.choice(_TEXTS)}", "code": chance.choice(_NEW)}
    case.events, case.complete = [{"error": error | _unknown(chance)}], False
    case.traits.append(case.status)


def _chat(chance, name, stream):
    body = {"model": "sim-chat", "temperature": 0, "messages": [{"role": "user", "content": name}]}
    finish = chance.choice(["stop"] * 5 + ["length", "content_filter", None, *_NEW[3:]])
    message = {"role": "assistant", "content": chance.choice(_TEXTS)}
    shape = chance.choice(["text"] * 3 + ["empty", "nullable", "loose", "tool", "parts", "json"])
    if stream and finish is None:
        finish = "stop"  # A stream that never says why it stopped is an allowed difference.
    match shape:
        case "empty":
            message["content"] = chance.choice([None, ""])
        case "nullable" | "loose":
            strict = shape == "nullable"
            schema = {"name": "s", "strict": strict, "schema": _NULLABLE if strict else _COUNT}
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
            message["content"] = '{"n": null}'
        case "tool":
            body["tools"] = [{"type": "function", "function": {"name": "f", "parameters": _COUNT}}]
            body["tool_choice"] = chance.choice(["auto", "required"])
            arguments = chance.choice(['{"n": "3"}', '{"n": 3', ""])
            call = {"index": 0, "id": "c", "function": {"name": "f", "arguments": arguments}}
            message |= {"content": None, "tool_calls": [call | {"type": "function"}]}
        case "parts":
            body["response_format"] = {"type": "json_object"}
            message["content"] = [
                {"type": "thinking", "thinking": []},
                {"type": "text", "text": "{}"},
            ]
        case "json":
            body["response_format"], message["content"] = {"type": "json_object"}, '{"a": 1}'
    head = {"id": SERIAL, "model": "sim-chat"} | _unknown(chance)
    if stream:
        body["stream"] = True
        deltas = [message]
        if shape == "text":
            deltas = [{"content": piece} for piece in _pieces(chance, message["content"])]
        choices = [{"delta": delta, "finish_reason": None} for delta in deltas]
        choices.append({"delta": {}, "finish_reason": finish})
        events = [head | {"choices": [{"index": 0} | each]} for each in choices] + ["[DONE]"]
    else:
        choice = {"index": 0, "message": message | _unknown(chance), "finish_reason": finish}
        events = [head | {"choices": [choice]}]
    complete = finish == "stop" and shape in ("text", "nullable", "parts", "json")
    traits = [shape, finish]
    return Case(
        name=name,
        url=CHAT,
        body=body,
        stream=stream,
        events=events,
        complete=complete,
        traits=traits,
    )


def _responses(chance, name, stream):
    body = {"model": "sim-chat", "temperature": 0, "input": name}
    status = chance.choice(["completed"] * 4 + ["incomplete", "failed"])
    shape, text = chance.choice(["text"] * 3 + ["empty", "other item"]), chance.choice(_TEXTS)
    message = {"type": "message", "id": "m", "content": [{"type": "output_text", "text": text}]}
    output = [message] if shape == "text" else []
    if shape == "other item":
        schema = _COUNT | {"additionalProperties": False}
        body["text"] = {
            "format": {"type": "json_schema", "name": "s", "strict": True, "schema": schema}
        }
        output = [{"type": chance.choice(["mcp_approval_request", "shell_call", "flux_call"])}]
    response = {"id": SERIAL, "object": "response", "status": status, "output": output}
    response |= {"error": None} | _unknown(chance)
    if status == "failed":
        response["error"] = {"code": chance.choice(["bio_policy", "flux"]), "message": "No."}
    events = [response]
    if stream:
        body["stream"] = True
        begun = {"id": SERIAL, "status": "in_progress", "output": []}
        pieces = _pieces(chance, text) if shape == "text" else []
        events = [
            {"type": "response.created", "response": begun},
            *({"type": "response.output_text.delta", "delta": piece} for piece in pieces),
            {"type": f"response.{chance.choice(_NEW)}"},
            {"type": f"response.{status}", "response": response},
        ]
    complete = status == "completed" and shape == "text"
    traits = [shape, status]
    return Case(
        name=name,
        url=RESPONSES,
        body=body,
        stream=stream,
        events=events,
        complete=complete,
        traits=traits,
    )


def _gemini(chance, name, stream):
    config = {"temperature": 0}
    body = {"contents": [{"parts": [{"text": name}]}], "generationConfig": config}
    finish = chance.choice(["STOP"] * 4 + ["MAX_TOKENS", "SAFETY", "FLUX"])
    shape, text = chance.choice(["text"] * 3 + ["empty", "oneOf"]), chance.choice(_TEXTS)
    if shape == "oneOf":  # Gemini reads it as anyOf.
        either = {"oneOf": [{"type": "number"}, {"type": "integer"}]}
        config |= {"responseMimeType": "application/json", "responseJsonSchema": either}
        text = "3"
    pieces = [] if shape == "empty" else _pieces(chance, text) if stream else [text]
    contents = [{"role": "model", "parts": [{"text": piece}]} for piece in pieces]
    candidates = [{"content": content} for content in contents or [{"role": "model"}]]
    candidates[-1]["finishReason"] = finish
    events = [
        {"responseId": SERIAL, "candidates": [each]} | _unknown(chance) for each in candidates
    ]
    url = GEMINI + ("streamGenerateContent?alt=sse" if stream else "generateContent")
    complete = finish == "STOP" and shape != "empty"
    traits = [shape, finish]
    return Case(
        name=name,
        url=url,
        body=body,
        stream=stream,
        events=events,
        complete=complete,
        traits=traits,
    )


def on_the_wire(case, serial, chance):
    """The provider's bytes, in one of the spellings that SDKs read."""

    def spell(value, indent=None):
        text = json.dumps(value, ensure_ascii=chance.random() < 0.5, indent=indent)
        return text.replace(SERIAL, f"call-{serial}").encode(errors="backslashreplace")

    if not case.stream or case.status != 200:
        return spell(case.events[0], indent=chance.choice([None, 2]))
    newline, data = chance.choice([b"\n", b"\r\n"]), chance.choice([b"data: ", b"data:"])
    lines = []
    for event in case.events:
        if chance.random() < 0.2:
            lines += [b": keep-alive", b""]
        if case.url == RESPONSES:
            lines.append(b"event: " + event["type"].encode())
        lines += [data + (b"[DONE]" if event == "[DONE]" else spell(event)), b""]
    return b"".join(line + newline for line in lines)
