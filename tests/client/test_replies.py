"""Joining a reply's parts in memory."""

from types import SimpleNamespace

import msgspec

from carpool.client.replies import BROKEN, PartialReplies, reply_in
from carpool.schemas.events import wire


def piece(text, *, at, status="part", attempt="a"):
    blank = wire.failure(BROKEN)
    return msgspec.structs.replace(
        blank, status=status, error=None, text=text, at=at, attempt=attempt
    )


def test_parts_are_joined_once_however_often_they_come():
    replies = PartialReplies()
    for each in (piece("ab", at=0), piece("ab", at=0), piece("cd", at=2)):
        assert replies.add("r", each) is None
    assert replies.add("r", piece("ef", at=4, status="ok")).text == "abcdef"
    assert not replies


def test_a_missing_part_breaks_the_reply():
    replies = PartialReplies()
    replies.add("r", piece("ab", at=0))
    assert replies.add("r", piece("ef", at=4, status="ok")).error == BROKEN


def test_a_stream_keeps_to_its_first_attempt():
    replies = PartialReplies()
    for each in (piece("ab", at=0), piece("xyz", at=0, attempt="b"), piece("c", at=2)):
        replies.add_to_first_attempt("r", each)
    assert replies.text_so_far("r") == b"abc"


def test_a_record_that_is_no_reply_is_passed_over():
    too_deep = b'{"body":%b%b}' % (b"[" * 100_000, b"]" * 100_000)
    for value in (None, b"not JSON", b"[]", too_deep):
        assert reply_in(SimpleNamespace(value=value)) is None
