"""Reading the requests that a user saved for `explain`, each exactly as it was spelled."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import islice
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec

from ...schemas.events.public import MAX_BODY_BYTES
from ...schemas.settings.environment import SetupError

MAX_SAMPLES = 1000
_MAX_FILE_BYTES = 2 * MAX_BODY_BYTES
_NEXT_VALUE = re.compile(r"\S")


class Sample(NamedTuple):
    name: str
    raw: bytes


def read_samples(paths: list[Path], *, piped: BinaryIO | None = None) -> list[Sample]:
    """The requests in these files. The path `-` stands for `piped`. Raises SetupError."""
    samples: list[Sample] = []
    for path in paths:
        name = "stdin" if path == Path("-") else str(path)
        try:
            values = list(islice(_values(_text(path, piped)), MAX_SAMPLES + 1))
        except OSError as error:
            raise SetupError(f"Cannot read {name}: {error.strerror}") from None
        except UnicodeError:
            raise SetupError(f"{name} is not UTF-8. Save it as UTF-8.") from None
        except (ValueError, msgspec.DecodeError) as error:
            raise SetupError(f"{name} is not valid JSON: {error}") from None
        except RecursionError:
            raise SetupError(f"{name} is nested too deeply") from None
        if not values:
            raise SetupError(f"{name} holds no request")
        samples += [
            Sample(f"{name} #{number}" if len(values) > 1 else name, raw)
            for number, raw in enumerate(values, 1)
        ]
        if len(samples) > MAX_SAMPLES:
            raise SetupError(f"explain takes at most {MAX_SAMPLES:,} requests at a time")
    return samples


def _text(path: Path, piped: BinaryIO | None) -> str:
    if path != Path("-"):
        source = path.open("rb")
    elif piped:
        source = nullcontext(piped)
    else:
        raise SetupError("Name a file that holds a request, or pipe one in.")
    with source as file:
        data = file.read(_MAX_FILE_BYTES + 1)
    if len(data) > _MAX_FILE_BYTES:
        raise SetupError(f"explain takes files of at most {_MAX_FILE_BYTES >> 20} MiB")
    return data.decode(json.detect_encoding(data))


def _values(text: str) -> Iterator[bytes]:
    """One value, one a line, several in a row, or an array of them."""
    decoder, end = json.JSONDecoder(), 0
    while found := _NEXT_VALUE.search(text, end):
        _, end = decoder.raw_decode(text, found.start())
        raw = text[found.start() : end].encode()
        if raw.startswith(b"["):
            yield from map(bytes, msgspec.json.decode(raw, type=list[msgspec.Raw]))
        else:
            yield raw
