"""Sound, and edits of images. Nothing of them is stored."""

import orjson
from aiohttp import web

from .answers import answer_for
from .call import Call, form_of
from .encoding import events_response, json_response
from .replies import error_for


def speech_for(text: str) -> bytes:
    """The sound of a text: every byte value, and then its answer, once for each character."""
    return (bytes(range(256)) + answer_for(text).encode()) * len(text)


def _speak(call: Call) -> web.Response:
    return web.Response(body=speech_for(orjson.loads(call.raw)["input"]), content_type="audio/mpeg")


def _transcribe(call: Call) -> web.Response:
    form = form_of(call)
    text = f"{len(form['file'])} bytes for {form['model'].decode()}"
    usage = {"type": "tokens", "input_tokens": 100, "output_tokens": 10}
    if form.get("stream") == b"true":
        done = {"type": "transcript.text.done", "text": text, "usage": usage}
        return events_response([{"type": "transcript.text.delta", "delta": text}, done])
    if form.get("response_format") == b"text":
        return web.Response(text=text)
    return json_response({"text": text, "usage": usage})


def _edit_image(call: Call) -> web.Response:
    prompt = form_of(call)["prompt"].decode()
    return json_response({"created": 0, "data": [{"revised_prompt": answer_for(prompt)}]})


_HANDLERS = {
    "/v1/audio/speech": _speak,
    "/v1/audio/transcriptions": _transcribe,
    "/v1/audio/translations": _transcribe,
    "/v1/images/edits": _edit_image,
}


def serve_media(call: Call) -> web.Response | None:
    """None for a call about anything else."""
    dialect, path = call.without_azure
    if (dialect, call.method) != ("openai", "POST") or path not in _HANDLERS:
        return None
    try:
        return _HANDLERS[path](call)
    except KeyError as error:
        return error_for(call, 400, f"The request lacks {error}.")
