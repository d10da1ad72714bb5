"""Text files as numbered lines, and JSONL as numbered objects."""

from __future__ import annotations

import codecs
import re
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

from ...schemas.environment import SetupError
from ...schemas.events import MAX_BODY_BYTES

T = TypeVar("T")
_UNDECODED = re.compile("[\ud800-\udfff]")
NOT_DECODED = "The text is not in the expected encoding. Name the file's with --encoding"


class Bad(NamedTuple):
    """A row that cannot be used. The others go on."""

    line: int
    why: str
    id: object = None


def is_decoded(text: str) -> bool:
    return text.isascii() or not _UNDECODED.search(text)


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """Bytes that cannot be decoded spoil only their own line: see `is_decoded`."""
    try:
        codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
        with path.open(encoding=codec, errors="surrogateescape") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_BODY_BYTES), ""), 1):
                # Half of UTF-16 reads as valid UTF-8, with a NUL beside each letter.
                if number == 1 and (4 * line.count("\0") > len(line) or not is_decoded(line)):
                    raise UnicodeError
                if len(line) == MAX_BODY_BYTES:
                    raise SetupError(f"{path}: line {number} is over {MAX_BODY_BYTES >> 20} MiB")
                yield line
    except LookupError:
        raise SetupError(f"--encoding: {encoding!r} is not a text encoding") from None
    except UnicodeError:
        raise SetupError(
            f"{path} is not {encoding} text. Save it as UTF-8, or name its encoding, as in "
            "--encoding utf-16 or --encoding cp1252."
        ) from None
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}") from None


def filled_lines(path: Path, encoding: str) -> Iterator[tuple[int, str] | Bad]:
    for number, line in enumerate(read_lines(path, encoding), 1):
        # Files that were joined with `cat` have a byte order mark at each seam.
        line = line.removeprefix("\ufeff").removesuffix("\n")
        if line.strip():
            yield (number, line) if is_decoded(line) else Bad(number, NOT_DECODED)


def read_objects(
    path: Path, encoding: str, decode: Callable[[str], object]
) -> Iterator[tuple[int, dict[str, Any]] | Bad]:
    for index, row in enumerate(filled_lines(path, encoding)):
        if isinstance(row, Bad):
            yield row
            continue
        number, line = row
        if not index and (line.strip() in ("{", "[") or re.match(r"\s*\[\s*\{", line)):
            raise SetupError(
                f"{path} is not JSONL, which has one whole object on each line. "
                "`jq -c '.[]'` converts an array, and `jq -c .` indented objects."
            )
        try:
            value = decode(line)
        except (ValueError, RecursionError) as error:
            yield Bad(number, f"Not a JSON object: {getattr(error, 'msg', error)}")
            continue
        if isinstance(value, dict):
            yield number, cast(dict[str, Any], value)
        else:
            yield Bad(number, "Not a JSON object")


def begun(rows: Iterator[T], path: Path) -> Iterator[T]:
    """Read the first row now, so that a wrong file is refused before anything is started."""
    for first in rows:
        return chain([first], rows)
    raise SetupError(f"{path} has no rows")
