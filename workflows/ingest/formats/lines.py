"""Text files as numbered lines, and JSONL as numbered objects."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

from ....schemas.events.public import MAX_BODY_BYTES
from ....schemas.settings.environment import SetupError

T = TypeVar("T")


class BadRow(NamedTuple):
    """A row that cannot be used. The others go on."""

    line: int
    why: str
    id: object = None


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    try:
        with path.open(encoding=encoding) as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_BODY_BYTES), ""), 1):
                if len(line) == MAX_BODY_BYTES:
                    raise SetupError(f"{path}: line {number} is over {MAX_BODY_BYTES >> 20} MiB")
                # Files that were joined with `cat` have a byte order mark at each seam.
                yield line.removeprefix("\ufeff")
    except LookupError:
        raise SetupError(f"--encoding: {encoding!r} is not a text encoding") from None
    except UnicodeError:
        raise SetupError(
            f"{path} is not {encoding} text. Save it as UTF-8, or name its encoding, as in "
            "--encoding utf-16 or --encoding cp1252."
        ) from None
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}") from None


def filled_lines(path: Path, encoding: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(read_lines(path, encoding), 1):
        if line.strip():
            yield number, line.removesuffix("\n")


def read_objects(
    path: Path, encoding: str, decode: Callable[[str], object]
) -> Iterator[tuple[int, dict[str, Any]] | BadRow]:
    for index, (number, line) in enumerate(filled_lines(path, encoding)):
        if not index and (line.strip() in ("{", "[") or re.match(r"\s*\[\s*\{", line)):
            raise SetupError(
                f"{path} is not JSONL, which has one whole object on each line. "
                "`jq -c '.[]'` converts an array, and `jq -c .` indented objects."
            )
        try:
            value = decode(line)
        except (ValueError, RecursionError) as error:
            yield BadRow(number, f"Not a JSON object: {getattr(error, 'msg', error)}")
            continue
        if isinstance(value, dict):
            yield number, cast(dict[str, Any], value)
        else:
            yield BadRow(number, "Not a JSON object")


def with_first_row_read(rows: Iterator[T], path: Path) -> Iterator[T]:
    """Read the first row now, so that a wrong file is refused before anything is started."""
    for first in rows:
        return chain([first], rows)
    raise SetupError(f"{path} has no rows")
