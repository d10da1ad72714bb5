"""What the simulated provider stores. Like a real account, it shows all of it to any caller."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

import orjson
from aiohttp import web

from .call import Call, Json, form_of
from .encoding import events_response, json_response
from .replies import answer_body, error_for

_PAGE = 20
_GEMINI = "/v1(?:beta)?"
_ID = r"(?P<id>[\w-]+)"

Handler = Callable[["Account", Call, str], web.Response]
_HANDLERS: list[tuple[str, str, re.Pattern[str], Handler]] = []


def _on(dialects: str, method: str, path: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        _HANDLERS.extend((each, method, re.compile(path), handler) for each in dialects.split())
        return handler

    return register


@dataclass
class Account:
    objects: dict[str, Json] = field(default_factory=dict[str, Json])  # By id, oldest first.
    contents: dict[str, bytes] = field(default_factory=dict[str, bytes])
    kinds: dict[str, str] = field(default_factory=dict[str, str])  # The list that has each id.

    def serve(self, call: Call) -> web.Response | None:
        """The answer to a call about what is stored. None for any other call."""
        dialect, path = call.without_azure
        for own_dialect, method, pattern, handler in _HANDLERS:
            if (own_dialect, method) == (dialect, call.method) and (
                found := pattern.fullmatch(path)
            ):
                try:
                    return handler(self, call, found.groupdict().get("id", ""))
                except KeyError as error:
                    return error_for(call, 404, f"No such object: {error}")
        return None

    def add(self, call: Call, kind: str, id: str, **fields: object) -> Json:
        naming = "name" if call.dialect == "gemini" and "/" in id else "id"
        self.objects[id], self.kinds[id] = {naming: id, **fields}, f"{call.dialect} {kind}"
        return self.objects[id]

    def keep_response(self, call: Call) -> None:
        """Raises KeyError if the request names a response or an item that is not stored."""
        body = call.body
        given: list[Json] = [] if isinstance(body["input"], str) else body["input"]
        named = [
            each["id"] for each in given if each.get("type") in ("reasoning", "item_reference")
        ]
        for id in filter(None, [*named, body.get("previous_response_id")]):
            self.objects[id]
        response = answer_body(call)
        self.objects |= {each["id"]: each for each in (response, *response["output"])}

    def newest_first(self, call: Call, kind: str) -> list[str]:
        return [id for id in reversed(self.kinds) if self.kinds[id] == f"{call.dialect} {kind}"]


_OPENAI_KINDS = "files|batches|responses|conversations|vector_stores|messages/batches"


@_on("openai anthropic", "GET", f"/v1/(?:{_OPENAI_KINDS})/{_ID}")
@_on("gemini", "GET", rf"{_GEMINI}/(?P<id>(?:files|cachedContents|batches)/[\w-]+)")
@_on("gemini", "GET", f"{_GEMINI}/interactions/{_ID}")
def retrieve(account: Account, call: Call, id: str) -> web.Response:
    found = account.objects[id]
    if call.query.get("stream") == "true":
        return events_response(
            [{"type": "response.completed", "response": found, "sequence_number": 0}]
        )
    return json_response(found)


@_on("openai anthropic", "DELETE", f"/v1/(?:{_OPENAI_KINDS})/{_ID}")
@_on("gemini", "DELETE", rf"{_GEMINI}/(?P<id>(?:files|cachedContents|batches)/[\w-]+)")
@_on("gemini", "DELETE", f"{_GEMINI}/interactions/{_ID}")
def delete(account: Account, call: Call, id: str) -> web.Response:
    del account.objects[id]
    return json_response({} if call.dialect == "gemini" else {"id": id, "deleted": True})


@_on("openai", "POST", f"/v1/(?:responses|batches)/{_ID}/cancel")
def cancel(account: Account, call: Call, id: str) -> web.Response:
    return json_response(account.objects[id] | {"status": "cancelled"})


@_on("openai", "POST", f"/v1/conversations/{_ID}")
@_on("gemini", "PATCH", rf"{_GEMINI}/(?P<id>cachedContents/[\w-]+)")
def update(account: Account, call: Call, id: str) -> web.Response:
    account.objects[id] |= orjson.loads(call.raw)
    return json_response(account.objects[id])


@_on("openai", "GET", "/v1/(?P<id>files|batches|vector_stores)")
@_on("anthropic", "GET", "/v1/(?P<id>messages/batches)")
def list_after_an_id(account: Account, call: Call, kind: str) -> web.Response:
    ids = account.newest_first(call, kind)
    if after := call.query.get("after") or call.query.get("after_id"):
        ids = ids[ids.index(after) + 1 :]
    ids = [id for id in ids if id in account.objects]
    page = ids[: int(call.query.get("limit") or _PAGE)]
    edges = {"first_id": page[0], "last_id": page[-1]} if page else {}
    data = [account.objects[id] for id in page]
    return json_response(
        {"object": "list", "data": data, "has_more": len(ids) > len(page), **edges}
    )


@_on("anthropic", "GET", "/v1/(?P<id>files)")
@_on("gemini", "GET", f"{_GEMINI}/(?P<id>files|cachedContents|batches)")
def list_by_token(account: Account, call: Call, kind: str) -> web.Response:
    query, ids = call.query, account.newest_first(call, kind)
    start = int(query.get("pageToken") or query.get("page") or 0)
    end = start + int(query.get("pageSize") or query.get("limit") or _PAGE)
    page = [account.objects[id] for id in ids[start:end] if id in account.objects]
    token = str(end) if end < len(ids) else None
    if call.dialect == "anthropic":
        return json_response({"data": page, "next_page": token})
    body = {"operations" if kind == "batches" else kind: page, "nextPageToken": token}
    return json_response({name: value for name, value in body.items() if value})


@_on("openai anthropic", "POST", "/v1/files")
def upload(account: Account, call: Call, _: str) -> web.Response:
    form, id = form_of(call), f"file-{call.id}"
    account.contents[id] = form["file"]
    purpose = form.get("purpose", b"").decode()
    named = re.search(rb'filename="([^"]*)"', call.raw)
    about = {"purpose": purpose, "filename": named and named[1].decode(errors="replace")}
    return json_response(account.add(call, "files", id, bytes=len(form["file"]), **about))


@_on("openai anthropic", "GET", f"/v1/files/{_ID}/content")
@_on("anthropic", "GET", f"/v1/messages/batches/{_ID}/results")
@_on("gemini", "GET", rf"/download{_GEMINI}/(?P<id>files/[\w-]+):download")
def download(account: Account, call: Call, id: str) -> web.Response:
    headers = {"content-disposition": f'attachment; filename="{id}"'}
    kind = "application/octet-stream"
    return web.Response(body=account.contents[id], content_type=kind, headers=headers)


@_on("gemini", "GET", rf"{_GEMINI}/files/[\w-]+:download")
def send_to_download(account: Account, call: Call, _: str) -> web.Response:
    return web.Response(status=302, headers={"location": f"/download{call.path}?alt=media"})


@_on("gemini", "POST", f"/upload{_GEMINI}/files")
def upload_in_chunks(account: Account, call: Call, _: str) -> web.Response:
    command, origin = call.headers["x-goog-upload-command"], f"http://{call.headers['host']}"
    if command == "start":
        account.contents[call.id] = b""
        key = call.headers.get("x-goog-api-key")
        link = f"{origin}{call.path}?key={key}&upload_id={call.id}&upload_protocol=resumable"
        return web.Response(headers={"x-goog-upload-url": link, "x-goog-upload-status": "active"})
    account.contents[call.query["upload_id"]] += call.raw
    if "finalize" not in command:
        return web.Response(headers={"x-goog-upload-status": "active"})
    name = f"files/{call.id}"
    content = account.contents[name] = account.contents.pop(call.query["upload_id"])
    uri = f"{origin}/v1beta/{name}"
    file = account.add(call, "files", name, uri=uri, downloadUri=uri, mimeType="video/mp4")
    file["sizeBytes"] = str(len(content))
    return json_response({"file": file}, {"x-goog-upload-status": "final"})


@_on("openai", "POST", "/v1/(?P<id>conversations|vector_stores)")
def create(account: Account, call: Call, kind: str) -> web.Response:
    return json_response(account.add(call, kind, f"{kind[:4]}_{call.id}", created_at=0))


@_on("openai", "POST", "/v1/batches")
def run_batch_file(account: Account, call: Call, _: str) -> web.Response:
    given, output = orjson.loads(call.raw), f"file-{call.id}"
    lines = account.contents[given["input_file_id"]].splitlines()
    results = [{"custom_id": orjson.loads(line)["custom_id"]} for line in lines]
    account.contents[output] = b"\n".join(map(orjson.dumps, results))
    account.add(call, "files", output, purpose="batch_output")
    batch = account.add(call, "batches", f"batch_{call.id}", **given, status="validating")
    response = json_response(batch)
    batch |= {"status": "completed", "output_file_id": output}
    return response


@_on("anthropic", "POST", "/v1/messages/batches")
def run_message_batch(account: Account, call: Call, _: str) -> web.Response:
    id, requests = f"msgbatch_{call.id}", orjson.loads(call.raw)["requests"]
    results = [{"custom_id": each["custom_id"], "result": {"type": "expired"}} for each in requests]
    account.contents[id] = b"\n".join(map(orjson.dumps, results))
    link = f"http://{call.headers['host']}/v1/messages/batches/{id}/results"
    batch = account.add(call, "messages/batches", id, processing_status="ended", results_url=link)
    return json_response(batch)


@_on("gemini", "POST", rf"{_GEMINI}/models/[\w.-]+:batchGenerateContent")
def run_inline_batch(account: Account, call: Call, _: str) -> web.Response:
    state = {"state": "BATCH_STATE_PENDING"}
    return json_response(account.add(call, "batches", f"batches/{call.id}", metadata=state))


@_on("gemini", "POST", f"{_GEMINI}/cachedContents")
def cache(account: Account, call: Call, _: str) -> web.Response:
    model = orjson.loads(call.raw)["model"]
    return json_response(
        account.add(call, "cachedContents", f"cachedContents/{call.id}", model=model)
    )


@_on("gemini", "POST", f"{_GEMINI}/interactions")
def interact(account: Account, call: Call, _: str) -> web.Response:
    given = orjson.loads(call.raw)
    usage = {"total_input_tokens": 3, "total_output_tokens": 5}
    made = account.add(call, "interactions", f"v1_{call.id}", status="completed", usage=usage)
    if not given.get("stream"):
        return json_response(made)
    kinds = ("interaction.created", "interaction.completed")
    return events_response([{"event_type": kind, "interaction": made} for kind in kinds])
