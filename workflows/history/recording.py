"""A recording: requests, prompts and answers in a file of JSON lines that outlives the topics."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
from pydantic import ValidationError

from ...client.history import Filter
from ...schemas.dialects import resolve
from ...schemas.errors import Refusal
from ...schemas.events.wire import encode
from ...schemas.planning.planner import Planner, planner_for
from ...schemas.settings.environment import SetupError
from ...schemas.stored.answer import Answer
from ...schemas.stored.audit import AuditRecord
from ...transport.connection import Connection
from ...transport.draft import Draft
from .archive import Archive, Entry, Prompt, place_of
from .gather import gather_entries

VERSION = 1
# Audit is read from the first request to the last, and a time range leaves its end out.
_MARGIN_S = 1


class _Header(msgspec.Struct):
    format: Literal["carpool-recording"]
    v: int
    exported_at: float = 0
    policy: msgspec.Raw = msgspec.Raw(b"null")


class _Line(msgspec.Struct, tag_field="kind", omit_defaults=True):
    pass


class _Prompt(_Line, tag="prompt"):
    fingerprint: str
    options: str
    body: str


class _Answer(_Line, tag="answer"):
    flight: str
    form: Literal["json", "text", "vector"]
    sha256: str
    text: str = ""
    vector: bytes = b""
    content_type: str = ""
    encoding: str | None = None  # Of `text`.
    headers: dict[str, str] | None = None
    reported_model: str = ""
    tokens_in: int = 0
    tokens_out: int = 0


class _Request(_Line, tag="request"):
    audit: AuditRecord
    partial: str = ""


class _End(_Line, tag="end"):
    """Tells a whole file from one that was cut short."""

    requests: int


_read_line = msgspec.json.Decoder(_Prompt | _Answer | _Request | _End).decode


@dataclass
class Exported:
    requests: int = 0
    gaps: Counter[str] = field(default_factory=Counter[str])  # Requests, by what they lack.


def export(archive: Archive, path: Path) -> Exported:
    """The file appears whole or not at all, and only its owner may read it. Raises SetupError."""
    exported, policy = Exported(), msgspec.Raw(archive.policy or b"null")
    header = _Header(format="carpool-recording", v=VERSION, exported_at=time.time(), policy=policy)
    try:
        with Draft(path, private=True) as draft:
            draft.file.write(encode(header) + b"\n")
            draft.file.writelines(encode(line) + b"\n" for line in _lines(archive, exported))
            draft.publish()
    except OSError as error:
        raise SetupError(f"Cannot write {path}: {error.strerror}") from None
    return exported


def _lines(archive: Archive, exported: Exported) -> Iterator[_Line]:
    for entry in archive.entries():
        record, answer, prompt = entry.record, archive.answer(entry), archive.prompt(entry)
        if prompt and archive.first_time("prompt", record.fingerprint):
            yield _Prompt(
                fingerprint=record.fingerprint,
                options=prompt.options.decode(),
                body=prompt.body.decode(),
            )
        if answer is None:
            exported.gaps[archive.why_no_answer(entry)] += 1
        elif answer.body and archive.first_time("answer", answer.flight + answer.digest):
            yield _line_of(answer)
        if answer and entry.was_asked and not prompt:
            exported.gaps["the prompt is no longer kept, so it cannot be served"] += 1
        exported.requests += 1
        yield _Request(audit=record, partial=entry.partial.decode())
    yield _End(requests=exported.requests)


def _line_of(answer: Answer) -> _Answer:
    assert answer.form in ("json", "text", "vector")
    line = _Answer(
        flight=answer.flight,
        form=answer.form,
        sha256=answer.digest,
        content_type=answer.content_type,
        encoding=answer.encoding,
        headers=answer.headers,
    )
    if answer.form == "vector":
        line.vector, line.reported_model = answer.body, answer.reported_model
    else:
        line.text = answer.body.decode()
    line.tokens_in, line.tokens_out = answer.tokens_in, answer.tokens_out
    return line


def load(archive: Archive, path: Path, wanted: Filter) -> None:
    """Raises SetupError unless the file is a whole recording whose answers match their hashes."""
    _read(archive, path, lambda entry: wanted.narrow(entry.record))
    if incomplete := archive.incomplete():
        _read(archive, path, lambda entry: place_of(entry).whole in incomplete)


def _read(archive: Archive, path: Path, wanted: Callable[[Entry], bool]) -> None:
    number, requests, end = 0, 0, None
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = ((n, text) for n, text in enumerate(file, 1) if text.strip())
            number, first = next(lines, (1, ""))
            archive.policy = _read_header(path, first)
            for number, text in lines:  # noqa: B007 (The error below names the line.)
                if end:
                    raise ValueError("there is more after the last line")
                line = _read_line(text)
                end = line if isinstance(line, _End) else None
                requests += isinstance(line, _Request)
                _add(archive, line, wanted)
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SetupError(f"{path} is not UTF-8, as a recording is") from None
    except (ValueError, RecursionError, Refusal) as error:
        raise SetupError(f"{path} is damaged at line {number}: {error}") from None
    if end is None or end.requests != requests:
        raise SetupError(f"{path} is incomplete: it was cut short, or lines were added or removed")


def _read_header(path: Path, text: str) -> bytes:
    try:
        header = msgspec.json.decode(text, type=_Header)
    except msgspec.DecodeError as error:
        why = f"Its first line is not the header that `carpool replay --export` writes: {error}"
        raise SetupError(f"{path} is not a recording. {why}") from None
    if header.v != VERSION:
        raise SetupError(f"{path} has format version {header.v}; this release reads {VERSION}")
    try:
        planner_for(bytes(header.policy))
    except ValidationError:
        raise ValueError("its policy is not valid") from None
    return bytes(header.policy)


def _add(archive: Archive, line: _Line, wanted: Callable[[Entry], bool]) -> None:
    if isinstance(line, _Prompt):
        archive.add_prompt(line.fingerprint, Prompt(line.options.encode(), line.body.encode()))
    elif isinstance(line, _Answer):
        answer = Answer(
            v=1,
            form=line.form,
            http_status=200,
            body=line.vector or line.text.encode(),
            content_type=line.content_type,
            encoding=line.encoding,
            headers=line.headers,
        )
        answer.flight, answer.reported_model = line.flight, line.reported_model
        answer.tokens_in, answer.tokens_out = line.tokens_in, line.tokens_out
        if answer.digest != line.sha256:
            raise ValueError("the answer does not match its hash")
        archive.add_answer(answer)
    elif isinstance(line, _Request):
        if len(line.audit.requests) != 1:
            raise ValueError("a line holds one request")
        if line.audit.requests[0].shape and line.audit.url:
            resolve(line.audit.url)
        archive.add_entries(filter(wanted, [Entry(line.audit, line.partial.encode())]))


class Checked(NamedTuple):
    requests: int
    mismatches: int


async def check(
    recorded: Archive, connection: Connection, *, on_mismatch: Callable[[Entry, str], None]
) -> Checked:
    """Compare each request, answer and prompt of a recording with the one that was audited."""
    first, last = recorded.db.execute("SELECT min(at), max(at) FROM entries").fetchone()
    planner, requests, mismatches = planner_for(recorded.policy), 0, 0
    with closing(Archive()) as audit:
        if first is not None:
            await gather_entries(audit, connection, Filter(since=first, until=last + _MARGIN_S))
        for entry in recorded.entries():
            requests += 1
            problem = _problem(recorded, planner, entry, audit.record_of(entry))
            if problem:
                mismatches += 1
                on_mismatch(entry, problem)
    return Checked(requests=requests, mismatches=mismatches)


def _problem(recorded: Archive, planner: Planner, entry: Entry, audited: AuditRecord | None) -> str:
    if audited is None:
        return "it is not in the audit"
    if audited != entry.record:
        same = audited.answer_hash == entry.record.answer_hash
        return f"its {'record' if same else 'answer'} differs from the audit's"
    if recorded.answer(entry) is None:
        return "the recording lacks its answer"
    if prompt := recorded.prompt(entry):
        try:
            if planner.plan(prompt.options, prompt.body).fingerprint == audited.fingerprint:
                return ""
        except Refusal:
            pass
        return "its prompt has another fingerprint: it was edited, or the settings had changed"
    return ""
