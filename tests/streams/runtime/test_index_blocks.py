"""Blocks of vectors in the index: their files, and what replaces or deletes them."""

import hashlib

import pytest

from carpool.schemas.stored.answer import Answer, write_answer
from carpool.schemas.stored.blocks import Block
from carpool.schemas.stored.control import Purge
from carpool.streams.core.state.store import IndexLost
from carpool.streams.runtime.index import SqliteIndex


def keys_of(name, count=64):
    return [hashlib.sha256(f"{name} {n}".encode()).hexdigest() for n in range(count)]


def block(name, keys=None, model="m", at=100):
    keys = keys or keys_of(name)
    common = Answer(v=1, form="vector", flight=name, model=model, at=at, until=at + 1000)
    answers = [Answer(v=1, form="vector", body=f"{name[0]}{key}".encode() * 94) for key in keys]
    return Block.of(common, keys=keys, answers=answers)


def holds(index, one):
    return index.get_many(one.fingerprints) == {each.key: each for each in one.answers()}


def files(folder):
    return list((folder / "0.vectors").iterdir())


@pytest.fixture
def index(tmp_path):
    index = SqliteIndex(tmp_path, "test", 2**30)
    yield index
    index.close()


@pytest.mark.parametrize("writes", [False, True])
def test_the_latest_word_on_a_key_counts(index, writes):
    keys, settle = keys_of("a"), index.write if writes else lambda: None
    own = Answer(v=1, form="vector", body=b"own!", key=keys[0], at=200)
    index.put_block(first := block("a", keys))
    settle()
    assert holds(index, first)
    index.put(own, write_answer(own))
    settle()
    assert index.get(own.key) == own
    index.put_block(second := block("b", keys))
    settle()
    assert holds(index, second)


@pytest.mark.parametrize("count", [1, 64])
def test_reading_the_topic_again_does_not_bring_back_a_replaced_vector(index, count):
    """A worker goes back to its last saved position, which lags behind what the index holds."""
    old, new = block("a", keys_of("a")[:count]), block("b", keys_of("a"), at=200)
    for each in (new, old, new):  # The old one had been evicted or replaced.
        index.put_block(each)
        index.write()
    assert holds(index, new)


@pytest.mark.parametrize("count", [1, 64])
def test_a_block_that_comes_again_leaves_later_vectors_alone(index, count):
    old, new = block("a"), block("b", keys_of("a")[:count], at=200)
    for each in (old, new, old):
        index.put_block(each)
        index.write()
    assert holds(index, new)


def test_purges_and_expiry_delete_files(index, tmp_path):
    purged, old, staying = block("p", model="gone"), block("o", at=1), block("s")
    for each in (purged, old, staying, staying):
        index.put_block(each)
    index.purge(Purge(at=500, model="gone"))
    assert not index.get_many(purged.fingerprints)
    list(index.sweep())
    list(index.expire(now=1050))
    assert not index.get_many(purged.fingerprints + old.fingerprints)
    assert holds(index, staying) and len(files(tmp_path)) == 1


@pytest.mark.parametrize("harm", ["unlink", "truncate", "swap"])
def test_a_damaged_file_is_never_served(index, tmp_path, harm):
    index.put_block(one := block("a"))
    index.write()
    (file,) = files(tmp_path)
    data = file.read_bytes()
    file.write_bytes(data[one.width :] + (data[: one.width] if harm == "swap" else b""))
    if harm == "unlink":
        file.unlink()
    with pytest.raises(IndexLost):
        index.get_many(one.fingerprints)
    assert not index.get_many(one.fingerprints) and not files(tmp_path)


def test_blocks_take_little_more_than_their_vectors_and_keep_to_the_cap(tmp_path):
    blocks = [block(f"n{number}") for number in range(40)]
    raw = sum(len(each.vectors) for each in blocks)
    for name, cap in (("roomy", 2**30), ("tight", raw // 2)):
        index = SqliteIndex(tmp_path / name, "test", cap)
        for each in blocks:
            index.put_block(each)
            index.write()
        index.close()
        index = SqliteIndex(tmp_path / name, "test", cap)
        held = sum(holds(index, each) for each in blocks)
        assert index.size() <= min(cap, 1.05 * raw)
        assert held == len(files(tmp_path / name)) >= (40 if cap > raw else 17)
        index.close()
