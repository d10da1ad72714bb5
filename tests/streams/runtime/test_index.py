"""The worker's index on disk: its cap, purges, and damage."""

import hashlib
from itertools import pairwise

import pytest

from carpool.schemas.stored.answer import Answer, write_answer
from carpool.schemas.stored.control import Purge
from carpool.streams.core.state.store import IndexLost
from carpool.streams.runtime.index import SqliteIndex


def scan(index, count, width):
    """A night's ingestion. Gives the share that hit."""
    hits = 0
    for number in range(count):
        key = hashlib.sha256(b"%d" % number).hexdigest()
        if index.get(key):
            hits += 1
        else:
            answer = Answer(v=1, form="vector", body=bytes(4 * width), key=key, at=1e10, until=2e10)
            index.put(answer, write_answer(answer))
        if not number % 100:
            index.write()
    index.write()
    return hits / count


def test_a_scan_slightly_over_the_cap_mostly_hits(tmp_path):
    count = 4000
    for width in (64, 384, 1536):
        roomy = SqliteIndex(tmp_path / f"roomy-{width}", "test", 2**40)
        scan(roomy, count, width)
        cap = int(roomy.size() / 1.1)
        roomy.close()

        index = SqliteIndex(folder := tmp_path / str(width), "test", cap)
        promised = Answer(v=1, form="json", body=b"{}", key="ff" * 32, at=1e10, pinned=True)
        index.put(promised, write_answer(promised))
        nights = [scan(index, count, width) for _ in range(4)]
        assert sum(nights[1:]) / 3 > 0.6, (width, nights)
        assert index.size() <= cap
        assert index.get(promised.key) == promised
        index.close()
        assert (folder / "0.sqlite").stat().st_size < 1.1 * cap


def test_an_index_that_is_damaged_or_of_other_topics_is_thrown_away(tmp_path):
    def hits(source):
        index = SqliteIndex(tmp_path, source, 2**30)
        share = scan(index, 10, 8)
        index.close()
        return share

    assert [hits("one"), hits("one"), hits("two")] == [0, 1, 0]
    (tmp_path / "0.sqlite").write_bytes(b"damaged" * 1000)
    assert [hits("two"), hits("two")] == [0, 1]


def test_a_purge_holds_at_once_and_frees_its_space_in_small_steps(tmp_path):
    index = SqliteIndex(tmp_path, "test", 2**40)
    scan(index, 3000, 3072)
    sizes = [index.size()]
    index.purge(Purge(at=2e10))
    assert index.get(hashlib.sha256(b"2999").hexdigest()) is None
    sizes += [index.size() for _ in index.sweep()]
    index.close()

    assert sizes[0] > 30 * 2**20 > 100 * sizes[-1]
    assert max(before - after for before, after in pairwise(sizes)) < 3 * 2**20


def test_damage_that_sqlite_cannot_see_is_never_served(tmp_path):
    index = SqliteIndex(tmp_path, "test", 2**40)
    answer = Answer(v=1, form="vector", body=b"\x3f" * 40_000, key="ab" * 32, at=1e10)
    index.put(answer, write_answer(answer))
    index.close()
    file = tmp_path / "0.sqlite"
    file.write_bytes(file.read_bytes().replace(b"\x3f" * 1000, bytes(1000), 1))

    index = SqliteIndex(tmp_path, "test", 2**40)
    with pytest.raises(IndexLost):
        index.get(answer.key)
    assert index.get(answer.key) is None
    index.close()


def test_an_answer_that_replaced_a_fallbacks_is_purged_with_its_own_model(tmp_path):
    index = SqliteIndex(tmp_path, "test", 2**30)
    for at, model in enumerate(("spare", "main")):
        answer = Answer(v=1, form="json", body=b"{}", key="ab" * 32, model=model, at=at, until=2e10)
        index.put(answer, write_answer(answer))
        index.write()
    index.purge(Purge(at=5, model="main"))
    left = index.get("ab" * 32)
    index.close()
    assert left is None
