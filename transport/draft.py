"""Writing a file so that it appears whole or not at all."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path
from typing import BinaryIO, Self


class Draft:
    """Write to `file` inside `with`, then `publish`. An unpublished draft is deleted on leaving.

    It is written as `NAME.part`, so the next run overwrites what a crash leaves behind. A `private`
    one gets a name of its own instead, and only its owner may ever read it.
    """

    file: BinaryIO

    def __init__(self, path: Path, *, private: bool = False) -> None:
        self._path, self._private = path, private

    def __enter__(self) -> Self:
        if self._private:
            descriptor, name = tempfile.mkstemp(dir=self._path.parent, suffix=".part")
            self._draft, self.file = Path(name), os.fdopen(descriptor, "wb")
        else:
            self._draft = self._path.with_name(f"{self._path.name}.part")
            self.file = self._draft.open("wb")
        return self

    def __exit__(self, *_: object) -> None:
        self._draft.unlink(missing_ok=True)
        self.file.close()

    def publish(self) -> None:
        """Give the file its name, once its bytes are on disk."""
        self.file.flush()
        os.fsync(self.file.fileno())
        self._draft.replace(self._path)
