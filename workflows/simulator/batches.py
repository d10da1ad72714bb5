"""OpenAI's Batch API with its awkward parts: late failures, slow cancelling, and shuffled rows."""

from collections.abc import Callable
from dataclasses import dataclass, field

import orjson
from aiohttp import web

from .account import Account
from .call import Call, Json
from .openai_dialect import openai_error
from .replies import answer_body, read_call

_OPEN = ("validating", "in_progress", "cancelling")
_QUEUE_FULL = {"code": "token_limit_exceeded", "message": "Enqueued token limit reached."}


@dataclass
class BatchRules:
    takes_s: float = 0  # Rows run evenly over this time, and none can be read until the end.
    window_s: float = 86_400
    cancelling_s: float = 0
    queue_tokens: int | None = None


@dataclass
class _Batch:
    state: Json
    rows: list[tuple[str, Call | str]]  # Each id, with its call or why that is invalid.
    began: float
    cancelled_at: float | None = None

    @property
    def tokens(self) -> int:
        return sum(row.prompt_tokens for _, row in self.rows if isinstance(row, Call))


@dataclass
class Batches:
    account: Account
    bill: Callable[[Call], None]
    _batches: dict[str, _Batch] = field(default_factory=dict[str, _Batch])

    def serve(
        self, call: Call, rules: BatchRules, dimensions: int, now: float
    ) -> web.Response | None:
        """Move every batch on to this time. None if the account can answer the call."""
        for batch in self._batches.values():
            self._advance(batch, rules, now)
        match call.method, call.path.split("/")[2:]:
            case "POST", ["batches"]:
                return self._create(call, rules, dimensions, now)
            case "POST", ["batches", id, "cancel"] if id in self._batches:
                batch = self._batches[id]
                if batch.state["status"] not in _OPEN:
                    return openai_error(409, "Cannot cancel a batch that has ended.")
                batch.state["status"], batch.cancelled_at = "cancelling", batch.cancelled_at or now
                return web.json_response(batch.state)
            case _:
                return None

    def _create(self, call: Call, rules: BatchRules, dimensions: int, now: float) -> web.Response:
        given = orjson.loads(call.raw)
        if given["input_file_id"] not in self.account.objects:
            return openai_error(400, "No such file.")
        lines = map(orjson.loads, self.account.contents[given["input_file_id"]].splitlines())
        rows = [(line["custom_id"], _read(line, call, dimensions)) for line in lines]
        state = self.account.add(call, "batches", f"batch_{call.id}", **given, status="validating")
        state |= {"created_at": int(call.started_at), "output_file_id": None, "error_file_id": None}
        response, batch = web.json_response(state), _Batch(state, rows, began=now)
        queued = sum(
            each.tokens for each in self._batches.values() if each.state["status"] in _OPEN
        )
        if rules.queue_tokens is not None and queued + batch.tokens > rules.queue_tokens:
            state |= {"status": "failed", "errors": {"data": [_QUEUE_FULL]}}
        elif len(dict(rows)) < len(rows):
            state |= {"status": "failed", "errors": {"data": [{"code": "duplicate_custom_id"}]}}
        self._batches[state["id"]] = batch
        return response

    def _advance(self, batch: _Batch, rules: BatchRules, now: float) -> None:
        if batch.state["status"] not in _OPEN:
            return
        ran_s = min((batch.cancelled_at or now) - batch.began, rules.window_s)
        if batch.cancelled_at:
            status = "cancelled" if now >= batch.cancelled_at + rules.cancelling_s else "cancelling"
        elif ran_s >= rules.takes_s:
            status = "completed"
        else:
            status = "expired" if ran_s >= rules.window_s else "in_progress"
        batch.state["status"] = status
        if status not in _OPEN:
            done = len(batch.rows) * (1 if ran_s >= rules.takes_s else ran_s / rules.takes_s)
            self._write_results(batch, int(done), f"batch_{status}")

    def _write_results(self, batch: _Batch, done: int, why_unrun: str) -> None:
        files: dict[str, list[Json]] = {"output": [], "error": []}
        for number, (id, row) in enumerate(batch.rows):
            result: Json = {"custom_id": id, "response": None, "error": None}
            if number >= done:
                files["error"].append(result | {"error": {"code": why_unrun}})
            elif isinstance(row, str):
                response = {"status_code": 400, "body": {"error": {"message": row}}}
                files["error"].append(result | {"response": response})
            else:
                self.bill(row)
                response = {"status_code": 200, "request_id": row.id, "body": answer_body(row)}
                files["output"].append(result | {"response": response})
        for kind, rows in files.items():
            if rows:
                id = batch.state[f"{kind}_file_id"] = f"file-{kind}-{batch.state['id']}"
                self.account.objects[id], self.account.kinds[id] = {"id": id}, "openai files"
                self.account.contents[id] = b"".join(
                    orjson.dumps(row) + b"\n" for row in rows[::-1]
                )


def _read(line: Json, creation: Call, dimensions: int) -> Call | str:
    row = Call(
        number=creation.number,
        path=line["url"],
        query={},
        headers={},
        raw=orjson.dumps(line["body"]),
        dialect="openai",
        endpoint=line["url"].removeprefix("/v1/"),
        model="",
        body=line["body"],
        tier="batch",
    )
    try:
        read_call(row, dimensions, max_inputs=2048)
    except (ValueError, LookupError, TypeError) as error:
        return str(error)
    return row
