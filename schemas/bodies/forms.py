"""Multipart forms and query strings, read as the fields that a provider will see.

Tenants are kept apart by what is found here. So a form is accepted only in the plain shape that
every parser reads alike, which the standard library's forgiving parser cannot be asked to check.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from ..errors import Refusal
from .fingerprint import MAX_VALUES, Json
from .lenient import NOT_JSON
from .weighing import count_values

MAX_PARTS = 1000
_MAX_HEAD_BYTES = 4096
_MAX_NAME_STEPS = 16
_CONTENT_TYPE = re.compile(
    r'multipart/form-data(?:; ?charset=utf-8)?; ?boundary=("?)([\w\'+./=?:-]{1,70})\1'
    r"(?:; ?charset=utf-8)?",
    re.IGNORECASE | re.ASCII,
)
_DISPOSITION = re.compile(
    rb'content-disposition: ?form-data; ?name=("?)(?P<name>[\w.\[\]-]{1,200})\1'
    rb'(?P<file>(?:; ?filename\*?=(?:"[^"]*(?<!\\)"|[^";\s]+)){0,2})',
    re.IGNORECASE,
)
_OTHER_HEADER = re.compile(
    rb"content-(?:type|length): ?[ -~]*|content-transfer-encoding: ?(?:binary|[78]bit)",
    re.IGNORECASE,
)
_NAME_STEP = re.compile(r"[^.\[\]]+")
# What a file counts as among the fields, if it is too long to be taken for an id or a name.
_FILE, _MAX_FILE_AS_TEXT_BYTES = "(a file)", 512


class Part(NamedTuple):
    name: str
    head: bytes
    content: bytes
    is_file: bool


def is_form(content_type: str) -> bool:
    return content_type.lower().startswith("multipart/form-data")


def read_form(content_type: str, body: bytes) -> list[Part]:
    """Raises Refusal unless the body is a plain multipart form."""
    mark = _mark_of(content_type)
    count = body.count(mark) - 1
    if count > MAX_PARTS:
        raise Refusal("too_large", f"The form has over {MAX_PARTS:,} parts")
    before, *pieces = (b"\r\n" + body).split(b"\r\n" + mark)
    if before or not pieces or len(pieces) != count + 1 or pieces.pop().rstrip(b"\r\n") != b"--":
        raise _malformed("its boundary must stand on a line of its own, around each part")
    return list(map(_read_part, pieces))


def with_field(content_type: str, parts: list[Part], name: str, value: str) -> bytes:
    """The form's body, with this text as the field of that name."""
    mark, head = (
        _mark_of(content_type),
        b'Content-Disposition: form-data; name="%b"' % name.encode(),
    )
    if mark in value.encode():
        raise _malformed(f"its boundary is in the {name}")
    pieces = [(head, value.encode())]
    pieces += [(part.head, part.content) for part in parts if part.name != name]
    return b"".join(
        [*(b"%b\r\n%b\r\n\r\n%b\r\n" % (mark, *each) for each in pieces), mark, b"--\r\n"]
    )


def form_fields(parts: list[Part]) -> list[Json]:
    """Each part as the JSON that it stands for. Some servers take even a file for a field."""
    texts = (part.content for part in parts if _may_be_json(part))
    if sum(count_values(text, MAX_VALUES) for text in texts) > MAX_VALUES:
        raise Refusal("too_large", f"The form has over {MAX_VALUES:,} JSON values")
    return nested((part.name, _value_of(part)) for part in parts)


def nested(pairs: Iterable[tuple[str, object]]) -> list[Json]:
    """An object for each name and value: `a[b][]=c` is `{"a": {"b": "c"}}`."""
    found: list[Json] = []
    for name, value in pairs:
        steps = [step for step in _NAME_STEP.findall(name) if not step.isdigit()] or [name]
        if len(steps) > _MAX_NAME_STEPS:
            raise Refusal("invalid_request", f"A field's name has over {_MAX_NAME_STEPS} levels")
        holder: Any = value
        for step in reversed(steps):
            holder = {step: holder}
        found.append(holder)
    return found


def _without_repeats(pairs: list[tuple[str, object]]) -> Json:
    if len(fields := dict(pairs)) != len(pairs):
        raise _malformed("JSON in it repeats a key")
    return fields


# For JSON that goes on as it is, since parsers disagree on which of two equal keys wins.
read_unambiguous = json.JSONDecoder(object_pairs_hook=_without_repeats).decode


def _may_be_json(part: Part) -> bool:
    is_text = part.is_file or part.name == "prompt"  # People write prompts for pictures in JSON.
    return not is_text and part.content.lstrip().startswith((b"{", b"["))


def _value_of(part: Part) -> object:
    if part.is_file and len(part.content) > _MAX_FILE_AS_TEXT_BYTES:
        return _FILE
    if _may_be_json(part):
        with suppress(*NOT_JSON):  # It may be text that only begins so.
            return read_unambiguous(part.content.decode())
    return part.content.decode(errors="replace")


def _mark_of(content_type: str) -> bytes:
    found = _CONTENT_TYPE.fullmatch(content_type)
    if found is None:
        raise _malformed("its Content-Type needs one boundary")
    return b"--" + found[2].encode()


def _read_part(piece: bytes) -> Part:
    head, blank_line, content = piece.partition(b"\r\n\r\n")
    if not blank_line or not head.startswith(b"\r\n") or len(head) > _MAX_HEAD_BYTES:
        raise _malformed("a part needs its headers, and then a blank line")
    head = head[2:]
    lines = [line for line in head.splitlines() if not _OTHER_HEADER.fullmatch(line)]
    found = _DISPOSITION.fullmatch(lines[0]) if len(lines) == 1 else None
    if found is None:
        raise _malformed("a part takes one Content-Disposition with a plain name, and a type")
    return Part(
        name=found["name"].decode(), head=head, content=content, is_file=bool(found["file"])
    )


def _malformed(why: str) -> Refusal:
    return Refusal("invalid_request", f"The multipart form cannot be read: {why}")
