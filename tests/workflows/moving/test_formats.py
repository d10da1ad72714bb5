"""What a move must know of the stored formats."""

from typing import get_args

from carpool.schemas.stored.results import Result
from carpool.streams.core.state.rows import RowData


def test_nothing_is_stored_that_a_move_does_not_translate():
    """Teach `workflows/moving/` the new kind, or it would be left behind with no word."""
    assert RowData.__struct_fields__ == ("v", "options", "flights", "held", "parked", "batches")
    assert [each.__name__ for each in get_args(Result)] == ["Answer", "Block", "Mark", "Release"]
