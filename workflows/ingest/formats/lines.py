"""Text files as pieces of text, and those as lines."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Iterable, Iterator

from ....schemas.events.public import MAX_BODY_BYTES
from ....schemas.settings.environment import SetupError
from .files import File

_PIECE_CHARS = 2**20
# What a byte reads as if the encoding has no character for it.
_INVALID_BYTE = re.compile("[\udc80-\udcff]")
_ADVICE = "Save the file as UTF-8, or name its encoding, as in --encoding cp1252"


def read_pieces(file: File, data: io.BufferedReader) -> Iterator[str]:
    """The file's text, with every line ending as `\\n`. A byte order mark names its encoding."""
    marked = json.detect_encoding(data.peek(4)[:4])
    encoding = file.encoding if marked == "utf-8" else marked
    try:
        text = io.TextIOWrapper(data, encoding=encoding, errors="surrogateescape")
        yield from iter(lambda: text.read(_PIECE_CHARS), "")
    except LookupError:
        raise SetupError(f"--encoding: {encoding!r} is not a text encoding") from None
    except UnicodeError:
        raise SetupError(f"{file} is not {encoding} text. {_ADVICE}.") from None


def lines_in(file: File, pieces: Iterable[str]) -> Iterator[str]:
    """Without their endings."""
    count, rest = 0, ""
    for piece in pieces:
        text = rest + piece
        if len(text.partition("\n")[0]) > MAX_BODY_BYTES:
            raise SetupError(f"{file}: line {count + 1} is over {MAX_BODY_BYTES >> 20} MiB")
        # Files that were joined with `cat` have a byte order mark at each seam.
        *lines, rest = text.removeprefix("\ufeff").replace("\n\ufeff", "\n").split("\n")
        count += len(lines)
        yield from lines
    if rest:
        yield rest


def invalid_bytes(file: File, text: str) -> str | None:
    """Why the row with this text fails, if some of its bytes were not text."""
    if text.isascii() or not _INVALID_BYTE.search(text):
        return None
    return f"The row has a byte that is not {file.encoding}. {_ADVICE}"
