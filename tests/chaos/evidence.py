"""What a run writes down as it goes, so that a wrong answer can be traced afterwards."""

import time
from contextlib import contextmanager
from contextvars import ContextVar

import orjson

# All that this task has sent and received for the request that it is judging.
exchanges = ContextVar("exchanges", default=())


def _plain(value):
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else repr(value)


def _line(facts):
    line = {"at": time.time()} | facts
    return orjson.dumps(line, default=_plain, option=orjson.OPT_APPEND_NEWLINE)


class Evidence:
    def __init__(self, history, findings):
        self._history, self._findings = history, findings

    def note(self, **facts):
        """A fault, a call to the provider, or an error reply."""
        self._history.write(_line(facts))

    def keep(self, **facts):
        """A wrong or crossed answer, with the whole of its exchanges."""
        self._findings.write(_line(facts | {"exchanges": exchanges.get()}))
        self._history.flush()


@contextmanager
def evidence_in(folder):
    with (
        (folder / "history.jsonl").open("wb") as history,
        (folder / "findings.jsonl").open("wb", buffering=0) as findings,
    ):
        yield Evidence(history, findings)
