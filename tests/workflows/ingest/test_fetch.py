from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from carpool.schemas.settings.environment import SetupError
from carpool.workflows.ingest.fetch import Fetcher
from carpool.workflows.ingest.job import Progress
from carpool.workflows.ingest.work import WorkFolder


def test_an_unreadable_reply_stops_the_run_but_not_the_next(tmp_path):
    work = WorkFolder(tmp_path / "work")
    fetcher = Fetcher(
        caller=MagicMock(),
        tenant="default",
        work=work,
        fatal_codes=(),
        progress=Progress(),
        on_progress=lambda _: None,
    )
    record = SimpleNamespace(key=work.caller.encode(), value=b'{"v":"2"}', offset=7)
    try:
        fetcher._take([record], lasting=True)  # Catching up, with nothing awaited.
        assert work.next_offset == 8
        fetcher._pending["key"] = 1
        with pytest.raises(SetupError, match="cannot be read"):
            fetcher._take([record], lasting=True)
    finally:
        work.close(finished=True)
