"""Calls that pass through: the provider's answer goes on as it is, be it JSON, events or bytes."""

from __future__ import annotations

import json
from base64 import b64encode
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Protocol
from urllib.parse import urljoin, urlsplit

import msgspec

from ...schemas.bodies import sse
from ...schemas.bodies.fingerprint import Json
from ...schemas.bodies.lenient import JSON_TYPE, NOT_JSON, read_json
from ...schemas.bodies.transcript import Transcript
from ...schemas.dialects.passing import Paging, Runs, usage_in
from ...schemas.dialects.state import Made
from ...schemas.dialects.values import obj, objs
from ...schemas.errors import Refusal
from ...schemas.events.public import MAX_BODY_BYTES
from ...schemas.planning import passing
from ...schemas.planning.plan import Plan
from ...schemas.stored.answer import STREAM, Answer
from ..call import Result
from .failures import Failures
from .generated import as_text, fits_in_a_reply
from .http import Response
from .lists import MAX_PAGES, OwnList, TooManyPages
from .owners import IdOwners
from .reception import Reception

_REDIRECTS = (301, 302, 303, 307, 308)
_MAX_HEADER_CHARS = 4096
_BYTES_TYPE = "application/octet-stream"
# These are answers about a stored thing, where any other may be a file that looks like one.
_CONTENT_ENDINGS = ("/content", ":download", "/results")


class Send(Protocol):
    """Makes one call with the plan's method and body. `read` gets only a 2xx response."""

    def __call__(
        self, *, url: str, read: Callable[[Response], Awaitable[Result]]
    ) -> Awaitable[Result]: ...


class _PageFailed(Exception):
    def __init__(self, result: Result) -> None:
        self.result = result


class PassedCall:
    """One attempt. It is one call, unless it follows a redirect or reads on through a list."""

    def __init__(
        self,
        plan: Plan,
        *,
        route: str,
        address: str,
        send: Send,
        reception: Reception,
        failures: Failures,
        owners: IdOwners | None,
    ) -> None:
        self._plan, self._endpoint = plan, plan.target.passed
        self._route, self._address, self._send = route, address, send
        self._reception, self._failures, self._owners = reception, failures, owners
        self._usage = (0, 0)

    async def make(self) -> Result:
        paging, owners = self._endpoint.lists, self._owners
        if paging and owners and owners.guards(self._route):
            result = await self._list(paging, owners)
        else:
            result = await self._call()
        # Such a refusal is mostly about what the request names, and no harmless call is like it.
        result.in_doubt = False
        result.may_have_acted = result.kind == "failed"
        return result

    async def _call(self) -> Result:
        url = passing.with_query(self._address, self._plan.target.query)
        result = await self._send(url=url, read=self._read)
        if result.status in _REDIRECTS and self._plan.resolved.options.method == "GET":
            # Gemini sends a download on to another path. The key goes to no other host.
            with suppress(ValueError):
                moved = urljoin(url, (result.headers or {}).get("location", ""))
                if urlsplit(moved)[:2] == urlsplit(url)[:2]:
                    result = await self._send(url=moved, read=self._read)
        result.answer.headers = self._headers_to_pass(result.headers or {})
        return result

    async def _list(self, paging: Paging, owners: IdOwners) -> Result:
        last = None

        async def fetch(query: str) -> Json:
            nonlocal last
            last = await self._send(
                url=passing.with_query(self._address, query), read=self._read_page
            )
            if last.kind != "answered":
                raise _PageFailed(last)
            return obj(read_json(last.answer.body))

        query = self._plan.target.query
        owned = partial(owners.owned, tenant=self._plan.lane.tenant, route=self._route)
        try:
            own_list = OwnList(paging, query=query, fetch=fetch, owned=owned)
            page = await own_list.page(await fetch(query))
        except _PageFailed as failure:
            return failure.result
        except TooManyPages:
            what = f"lists {MAX_PAGES} pages with nothing of this tenant's. Narrow the list"
            return self._failures.own("rejected", "bad_answer", what)
        assert last is not None
        self._look_through(page)
        if self._reception.new_ids:
            await self._reception.new_ids.save()
        last.answer = _json_answer(page, status=last.status)
        return last

    async def _read_page(self, response: Response) -> Result:
        body = await self._reception.read(response, MAX_BODY_BYTES)
        if not isinstance(_json_in(body), dict):  # What cannot be read cannot be filtered.
            return self._failures.own("rejected", "bad_answer", "sent a list that is not JSON")
        return Result(kind="answered", answer=Answer(v=1, form="json", body=body))

    async def _read(self, response: Response) -> Result:
        self._note_ids_outside_the_body(response.headers)
        content_type = response.headers.get("content-type", "")
        if self._plan.stream and content_type.startswith(STREAM):
            answer = await self._read_stream(response)
        else:
            body = await self._reception.read(response, MAX_BODY_BYTES)
            answer = self._whole_answer(response, body, content_type)
        if self._endpoint.runs is Runs.MODEL:
            answer.tokens_in, answer.tokens_out = self._usage
        return Result(kind="answered", answer=answer)

    def _whole_answer(self, response: Response, body: bytes, content_type: str) -> Answer:
        if self._plan.target.path.endswith(_CONTENT_ENDINGS):
            return _bytes_answer(body, status=response.status, content_type=content_type)
        if content_type.startswith(STREAM):
            return as_text(response, b"".join(map(self._take, sse.Splitter().feed(body + b"\n\n"))))
        data = obj(_json_in(body) if "json" in content_type else None)
        if not data:
            return _bytes_answer(body, status=response.status, content_type=content_type)
        self._look_through(data)
        if self._endpoint.relink:
            return _json_answer(data, status=response.status)
        if data.get("error"):
            body = self._failures.without_key(body)
        if b"\n" in body.strip() or not fits_in_a_reply(body):  # A reply must be one line.
            return as_text(response, body)
        return Answer(v=1, form="json", http_status=response.status, body=body.strip())

    async def _read_stream(self, response: Response) -> Answer:
        reception, splitter, size = self._reception, sse.Splitter(), 0
        transcript = reception.transcript = Transcript()
        async for chunk in response.small_chunks:
            size += len(chunk)
            if size > MAX_BODY_BYTES:
                raise OverflowError
            if part := b"".join(map(self._take, splitter.feed(chunk))):
                await reception.send_on(part, transcript)
            await reception.make_room(held=transcript.size + len(splitter.rest))
        reception.ending = self._take(bytes(splitter.rest))
        return Answer(v=1, form="text", content_type=STREAM)

    def _take(self, event: bytes) -> bytes:
        """Look through one event, and give it as it is to be sent on."""
        data = obj(_json_in(sse.data_of(event)))
        self._look_through(data)
        if data.get("error") or not data:
            event = self._failures.without_key(event)
        return event.decode(errors="replace").encode()

    def _look_through(self, data: Json) -> None:
        endpoint, new_ids = self._endpoint, self._reception.new_ids
        if any(usage := usage_in(data)):
            self._usage = usage
        for each in objs(data.get(endpoint.lists.items)) if endpoint.lists else [data]:
            if new_ids:
                new_ids.see(each)
            if endpoint.relink:
                endpoint.relink(each)

    def _note_ids_outside_the_body(self, headers: Mapping[str, str]) -> None:
        target, new_ids = self._plan.target, self._reception.new_ids
        if new_ids is None:
            return
        if self._plan.resolved.options.method == "DELETE" and self._endpoint.names_one_thing:
            # For a while it stays the tenant's, which then hears from the provider that it is gone.
            new_ids.add([Made(id=target.ids[0], lasting=False)])
        if link := self._link_in(headers):
            with suppress(Refusal):
                for parameter in passing.query_fields(link.partition("?")[2]):
                    new_ids.add(Made(id=each.id) for each in target.dialect.references(parameter))

    def _link_in(self, headers: Mapping[str, str]) -> str:
        """Where an upload goes on, as a path of Carpool's. The provider's may hold the key."""
        target = self._plan.target
        link = headers.get(target.dialect.link_header, "") if target.dialect.link_header else ""
        query = passing.without_parameters(link.partition("?")[2], target.dialect.key_parameters)
        return f"{target.path}?{query}" if query else ""

    def _headers_to_pass(self, headers: Mapping[str, str]) -> dict[str, str]:
        dialect = self._plan.target.dialect
        found = {name: headers.get(name, "") for name in dialect.answer_headers}
        found[dialect.link_header] = self._link_in(headers)
        return {name: value for name, value in found.items() if _fits_in_a_header(value)}


def _fits_in_a_header(value: str) -> bool:
    return 0 < len(value) <= _MAX_HEADER_CHARS and value.isascii() and value.isprintable()


def _json_in(body: bytes) -> object:
    with suppress(*NOT_JSON):
        return read_json(body)
    return None


def _json_answer(data: Json, *, status: int) -> Answer:
    try:
        return Answer(v=1, form="json", http_status=status, body=msgspec.json.encode(data))
    except UnicodeEncodeError:  # Half an emoji, which only an escape can hold.
        return _bytes_answer(json.dumps(data).encode(), status=status, content_type=JSON_TYPE)


def _bytes_answer(body: bytes, *, status: int, content_type: str) -> Answer:
    content_type = content_type if _fits_in_a_header(content_type) else _BYTES_TYPE
    answer = Answer(v=1, form="text", http_status=status, body=body, content_type=content_type)
    # In a reply, text of exactly this type would stand for a JSON body.
    if content_type == JSON_TYPE:
        answer.content_type += "; charset=utf-8"
    try:
        body.decode()
    except UnicodeDecodeError:
        answer.body, answer.encoding = b64encode(body), "base64"
    return answer
