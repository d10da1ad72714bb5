"""Finished work that is read back from the index."""

from contextlib import closing

import pytest

from carpool.schemas.stored.answer import Answer, write_answer
from carpool.schemas.stored.cache import Cache
from carpool.streams.core.state.store import Store
from carpool.streams.runtime.index import SqliteIndex


@pytest.mark.parametrize(("size", "shared"), [(2**20, True), (6000, False)])
def test_only_a_large_answer_from_disk_is_shared_through_the_cache(tmp_path, size, shared):
    answer = Answer(v=1, form="json", body=bytes(size), key="ab" * 32, at=1e10, until=2e10)
    with closing(SqliteIndex(tmp_path, "test", 2**30)) as index:
        index.put(answer, write_answer(answer))
        index.write()
        store = Store(Cache(2**24), index)
        first, second = (store.find_answer(answer.key, kept=True) for _ in range(2))

    assert first is not None
    assert first.answer == answer
    assert (first is second) == shared
    assert store.cache.large_answers == shared  # Intake then takes one record at a time.
