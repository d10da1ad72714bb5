"""Limits on one rendering of a template. The operator writes a loop, but a payload sizes it."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator

from ..events.public import MAX_BODY_BYTES

# Of the processor's time, so that a busy machine does not fail an honest event.
MAX_LOOPING_S = 0.5


class Overrun(Exception):
    """The rendering has passed a limit."""


class Meter:
    def __init__(self) -> None:
        self._printed = 0
        self._deadline = 0.0

    def reset(self) -> None:
        self._printed, self._deadline = 0, 0.0

    def printed(self, text: str) -> str:
        """Count the text of one `{{ }}`, which may go to a variable and not to the output."""
        self._printed += len(text)
        _check_length(self._printed)
        return text

    def turns(self, items: Iterable[object]) -> Iterator[object]:
        """The items of a loop, for as long as there is time."""
        self._deadline = self._deadline or time.thread_time() + MAX_LOOPING_S
        for item in items:
            self.turn()
            yield item

    def turn(self, _loop: object = None) -> None:
        """For the start of a loop's body, since `loop.length` takes all the items beforehand."""
        if time.thread_time() > self._deadline:
            raise Overrun(f"The loops take over {MAX_LOOPING_S} s")

    def join(self, pieces: Iterable[str]) -> str:
        """The output, in which a loop also repeats the template's own text."""
        kept: list[str] = []
        length = 0
        for piece in pieces:
            length += len(piece)
            _check_length(length)
            kept.append(piece)
        return "".join(kept)


def _check_length(length: int) -> None:
    if length > MAX_BODY_BYTES:
        raise Overrun(f"The text is over {MAX_BODY_BYTES >> 20} MiB")
