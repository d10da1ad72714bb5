"""Secrets, which come only from the environment and from files of their own."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

# Far above any key or token. A larger file was named by mistake.
_MAX_FILE_BYTES = 2**16

# Where a secret is: the name of a variable, or a file.
SecretSource = str | Path


class SetupError(Exception):
    """Carpool cannot start as it is set up. The message says what to change."""


class Secret(NamedTuple):
    """A secret's place, and the setting that names it."""

    source: SecretSource
    setting: str

    def read(self) -> str:
        """As it is now. Raises SetupError, which never quotes it."""
        if isinstance(self.source, Path):
            kind, value, lack = "file", self._text_of(self.source), "is empty"
        else:
            kind, value, lack = "variable", os.environ.get(self.source, ""), "is not set"
        if not (value := value.strip()):
            raise SetupError(f"{self.setting} names the {kind} {self.source}, which {lack}")
        if not value.isprintable():
            why = f"The {kind} {self.source} holds a line break or another hidden character"
            raise SetupError(why)
        return value

    def _text_of(self, path: Path) -> str:
        named = f"{self.setting} names the file {path}, which"
        try:
            with path.open("rb") as file:
                data = file.read(_MAX_FILE_BYTES + 1)
            if len(data) > _MAX_FILE_BYTES:
                raise SetupError(f"{named} is over {_MAX_FILE_BYTES >> 10} KiB")
            return data.decode("utf-8-sig")
        except OSError as error:
            raise SetupError(f"{named} cannot be read: {error.strerror}") from None
        except ValueError:
            raise SetupError(f"{named} is not UTF-8") from None


def secret_at(setting: str, source: SecretSource) -> Secret:
    """`setting` is the name that its two forms have before `_env` and `_file`."""
    return Secret(source, f"{setting}_{'file' if isinstance(source, Path) else 'env'}")


def secret_of(setting: str, variable: str | None, file: Path | None) -> Secret | None:
    source = file or variable
    return secret_at(setting, source) if source else None
