"""The HTTP calls of OpenAI's Batch API. None is repeated here."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from urllib.parse import quote, urlencode

import msgspec

from ...schemas.bodies.fingerprint import Json
from ...schemas.bodies.lenient import UNREADABLE
from ...schemas.dialects.values import count_of, error_in, obj, objs, text_of
from ...schemas.events.public import MAX_BODY_BYTES
from ...schemas.settings.fields import DAY_S
from ...schemas.stored.discounts import BatchEntry
from ..provider.client import Provider
from ..provider.http import Lost, NotSent, Response

# If Carpool never comes back, the provider deletes the files after this long.
_FILES_KEPT_S = 7 * DAY_S
_MAX_PAGES = 100
_SKEW_S = 3600
_MAX_ERROR_BYTES = 2**20
_TEMPORARY_STATUSES = (408, 409, 429)


class Refused(Exception):
    """The provider did nothing, and would refuse the same again."""

    def __init__(self, status: int, error: Json) -> None:
        super().__init__(f"HTTP {status}")
        self.status, self.error = status, error


class Unsure(Exception):
    """It may or may not have been done, and may work later."""


def is_queue_full(error: object) -> bool:
    """Whether too many tokens wait in the account's batches."""
    words = str(error).lower()
    return "token_limit_exceeded" in words or "enqueued token" in words


class BatchApi:
    """Every method raises Refused or Unsure."""

    def __init__(self, provider: Provider) -> None:
        self._provider = provider

    async def upload(self, entry: BatchEntry, rows: list[bytes]) -> str:
        """Returns the file's id."""
        boundary = secrets.token_hex(16)
        fields = {"purpose": "batch", "expires_after[anchor]": "created_at"}
        fields["expires_after[seconds]"] = str(_FILES_KEPT_S)
        part = f"--{boundary}\r\ncontent-disposition: form-data; name="
        head = "".join(f'{part}"{name}"\r\n\r\n{value}\r\n' for name, value in fields.items())
        head += f'{part}"file"; filename="{_file_name(entry)}"\r\n'
        head += "content-type: application/jsonl\r\n\r\n"
        body = b"".join((head.encode(), *rows, f"\r\n--{boundary}--\r\n".encode()))
        form = f"multipart/form-data; boundary={boundary}"
        return _id_of(await self._json("POST", "/v1/files", body, content_type=form))

    async def create(self, entry: BatchEntry) -> str:
        """Returns the batch's id."""
        body = {
            "input_file_id": entry.file_id,
            "endpoint": entry.path,
            "completion_window": "24h",
            "metadata": {"carpool": entry.name},
        }
        return _id_of(await self._json("POST", "/v1/batches", msgspec.json.encode(body)))

    async def find_batch(self, entry: BatchEntry) -> str:
        """The id of the batch that was made from its file. Empty if there is none."""
        return await self._find("/v1/batches", "input_file_id", entry.file_id, entry.began)

    async def find_file(self, entry: BatchEntry) -> str:
        return await self._find("/v1/files", "filename", _file_name(entry), entry.began)

    async def state(self, batch_id: str) -> Json:
        return await self._json("GET", f"/v1/batches/{quote(batch_id, safe='')}")

    async def cancel(self, batch_id: str) -> None:
        await self._json("POST", f"/v1/batches/{quote(batch_id, safe='')}/cancel", b"{}")

    async def delete(self, file_id: str) -> None:
        try:
            await self._json("DELETE", f"/v1/files/{quote(file_id, safe='')}")
        except Refused as refused:
            if refused.status != 404:
                raise

    async def lines(self, file_id: str) -> AsyncIterator[bytes]:
        """A file of results, which may be far larger than is good to hold."""
        async with self._open("GET", f"/v1/files/{quote(file_id, safe='')}/content") as response:
            rest = bytearray()
            async for chunk in response.chunks:
                rest += chunk
                if b"\n" in chunk:
                    *whole, rest = rest.split(b"\n")
                    for line in whole:
                        yield bytes(line)
                if len(rest) > MAX_BODY_BYTES:
                    raise Refused(response.status, {"message": "A row is too large"})
            yield bytes(rest)

    async def _find(self, path: str, field: str, value: str, since: float) -> str:
        """Lists have no filter, so they are read back to the time when the search began."""
        query = {"limit": "100"}
        for _ in range(_MAX_PAGES):
            page = await self._json("GET", path, query=query)
            items = objs(page.get("data"))
            if found := next((each for each in items if each.get(field) == value), None):
                return _id_of(found)
            if not items or not page.get("has_more"):
                return ""
            first, last = (count_of(items[end].get("created_at")) for end in (0, -1))
            if first > last and last < since - _SKEW_S:  # Only if the newest come first.
                return ""
            query["after"] = _id_of(items[-1])
        raise Unsure("the list is too long to search")

    async def _json(
        self,
        method: str,
        path: str,
        body: bytes | None = None,
        *,
        query: dict[str, str] | None = None,
        content_type: str = "application/json",
    ) -> Json:
        async with (
            self._open(method, path, body, query, content_type) as response,
            asyncio.timeout(self._provider.route.total_timeout_s),
        ):
            return obj(msgspec.json.decode(await response.read(MAX_BODY_BYTES)))

    @asynccontextmanager
    async def _open(
        self,
        method: str,
        path: str,
        body: bytes | None = None,
        query: dict[str, str] | None = None,
        content_type: str = "application/json",
    ) -> AsyncGenerator[Response]:
        request = self._provider.open(method, path, urlencode(query or {}), body, content_type)
        try:
            async with request as response:
                status = response.status
                if not 200 <= status < 300:
                    error = error_in(await response.read(_MAX_ERROR_BYTES))
                    may_pass = status >= 500 or status in _TEMPORARY_STATUSES
                    if may_pass and not is_queue_full(error):
                        raise Unsure(f"HTTP {status}")
                    raise Refused(status, error)
                yield response
        except (NotSent, Lost, TimeoutError, OverflowError, *UNREADABLE) as error:
            raise Unsure(type(error).__name__) from error


def _file_name(entry: BatchEntry) -> str:
    return f"carpool-{entry.name}.jsonl"


def _id_of(made: Json) -> str:
    if id := text_of(made.get("id")):
        return id
    raise Unsure("the answer has no id")
