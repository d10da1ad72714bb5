"""A call as a row of a batch's file, and its result read as if it had come by itself."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator

import msgspec

from ...schemas.bodies import fingerprint
from ...schemas.bodies.lenient import UNREADABLE
from ...schemas.dialects.generation import Generation
from ...schemas.planning.plan import Plan
from ...schemas.settings.routes import Route
from ...schemas.stored.discounts import KEY_BYTES
from .. import acting
from ..attempts import check_contract
from ..batching import batches
from ..call import Call, Result
from ..contracts.checkers import Checkers
from ..provider.client import Provider
from ..provider.failures import one_line
from ..provider.http import Response
from ..provider.memory import AnswerMemory
from ..provider.reception import Reception

_READ_S = 3600


class _Response(msgspec.Struct):
    status_code: int = 0
    request_id: str | None = None
    body: msgspec.Raw = msgspec.Raw(b"null")


class Row(msgspec.Struct):
    """A line of a file of results."""

    custom_id: str
    response: _Response | None = None


_read_row = msgspec.json.Decoder(Row).decode


class _Recorded(Response):
    def __init__(self, body: bytes) -> None:
        self.status, self.headers, self._body = 200, {"content-type": "application/json"}, body

    @property
    async def chunks(self) -> AsyncIterator[bytes]:  # pyright: ignore[reportIncompatibleMethodOverride]
        yield self._body


def may_be_a_row(plan: Plan) -> bool:
    """A row has no headers and no stream, and nothing can be checked or journalled as it begins."""
    endpoint = plan.target.endpoint
    if plan.stream or plan.changes_state or plan.stateful or plan.references or plan.makes_ids:
        return False
    is_taken = endpoint.in_batches if isinstance(endpoint, Generation) else plan.embeds
    return is_taken and not plan.resolved.options.headers


def row_id(call: Call) -> str:
    """The same after a crash, and for no call that may have another answer."""
    return (call.key or call.plan.fingerprint)[: 2 * KEY_BYTES]


def write_row(id: str, plan: Plan, route: Route) -> bytes:
    """Each input to embed has a row of its own, so a bad one fails alone and none is misplaced."""
    if plan.batch_key:
        body = batches.body(plan.target.embedding, [plan], route)
    else:
        body = one_line(fingerprint.outgoing(plan.body, plan.lane.model))
    row = {"custom_id": id, "method": "POST", "url": plan.target.path, "body": msgspec.Raw(body)}
    return msgspec.json.encode(row) + b"\n"


def read_row(line: bytes) -> Row | None:
    try:
        return _read_row(line)
    except UNREADABLE:
        return None


async def result_of(
    body: bytes, call: Call, *, provider: Provider, memory: AnswerMemory, checkers: Checkers
) -> Result:
    """For a row that was answered with HTTP 200. It passes the checks that any answer does."""
    reception = Reception(memory, emit=lambda _data, _transcript, _id: None)
    try:
        async with asyncio.timeout(_READ_S) as reception.time_limit:
            result = await provider.read(_Recorded(body), call.plan, reception)
        result.status = 200
        await check_contract(call, result, reception, checkers, route=provider.route)
    finally:
        memory.release(reception)
    if reception.tool_ran:
        result.may_have_acted = result.kind != "answered"
        acting.make_final(result, declared=False, accepted=True, stream=False)
    return result
