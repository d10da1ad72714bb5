"""From the paths that were named to the files to read, and from those to their bytes."""

from __future__ import annotations

import io
import lzma
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from ....schemas.settings.environment import SetupError
from ...text import counted
from .arrow import arrow

STDIN = Path("-")
FORMATS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    ".txt": "text",  # Lines, or a table that a spreadsheet saved.
}
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4", ".xz": "xz"}


class File(NamedTuple):
    path: Path
    format: str | None  # None if its name does not say.
    encoding: str = "utf-8"
    folder: Path | None = None  # The folder that was named, if the file was found in one.

    def __str__(self) -> str:
        return "stdin" if self.path == STDIN else str(self.path)

    @property
    def compression(self) -> str | None:
        return _COMPRESSIONS.get(self.path.suffix.lower())

    @contextmanager
    def open(self) -> Generator[io.BufferedReader]:
        """Its bytes, decompressed. Raises SetupError, also for a failure while they are read."""
        name = 0 if self.path == STDIN else self.path
        try:
            with open(name, "rb", closefd=name != 0) as raw:
                if self.compression == "xz":
                    with lzma.open(raw) as inflated:
                        yield io.BufferedReader(inflated)
                elif self.compression:
                    yield io.BufferedReader(arrow.CompressedInputStream(raw, self.compression))
                else:
                    yield raw
        except (OSError, EOFError, lzma.LZMAError) as error:
            why = getattr(error, "strerror", None) or error
            raise SetupError(f"Cannot read {self}: {why}") from None


def format_of(path: Path) -> str | None:
    inner = path.with_suffix("") if path.suffix.lower() in _COMPRESSIONS else path
    return FORMATS.get(inner.suffix.lower())


def find_files(
    paths: Sequence[Path], *, format: str | None, encoding: str, notice: Callable[[str], None]
) -> list[File]:
    """In the order given, with a folder's files in the order of their names. Each comes once."""
    files: dict[Path, File] = {}
    for path in paths:
        if path == STDIN or not path.is_dir():
            found = [File(path, format or format_of(path), encoding)]
        else:
            inside = [File(each, format or format_of(each), encoding, path) for each in _walk(path)]
            found = [each for each in inside if each.format]
            if not found:
                raise SetupError(f"No file in {path} has a name that ends in {' '.join(FORMATS)}")
            if others := [each for each in inside if not each.format]:
                notice(f"Left out {counted(len(others), 'file')} of no known kind: {others[0]}")
        for each in found:
            files.setdefault(each.path.resolve(), each)
    return list(files.values())


def _walk(folder: Path) -> Iterator[Path]:
    """Hidden files are left out, as are Spark's `_SUCCESS` and Excel's `~$` locks."""
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        raise SetupError(f"Cannot read {folder}: {error.strerror}") from None
    for path in paths:
        if not path.name.startswith((".", "_", "~$")):
            yield from _walk(path) if path.is_dir() else [path]
