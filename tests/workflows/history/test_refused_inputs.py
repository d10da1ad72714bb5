"""Which input a replay blames, when the provider has refused several."""

from contextlib import closing

from carpool.schemas.errors import fault
from carpool.schemas.stored.audit import AuditRecord, ColumnAudit, Outcome
from carpool.schemas.stored.column_audit import expanded
from carpool.workflows.history.archive import Archive, entries_of, place_of
from carpool.workflows.history.responses import _precedence


def record(index, at, **fields):
    outcome = Outcome(caller="c", id=f"r#{index}/4", result="called", offset=index, shape="packed:")
    return AuditRecord(v=1, at=at, tenant="t", requests=[outcome], **fields)


def column(*, ended_at, refused_at):
    """`refused_at` has a time for each input's index."""
    error, count = fault("provider_error", "No"), len(refused_at)
    inputs = ColumnAudit(
        places=sorted(refused_at),
        of=4,
        served="-" * count,
        fingerprints=bytes(32 * count),
        answer_hashes=bytes(32 * count),
        flights=[""] * count,
        tokens=[0] * count,
        attempts=[-1] * count,
        failed=[record(n, at, kind="flight", error=error) for n, at in refused_at.items()],
    )
    return record(min(refused_at), ended_at, kind="column", column=inputs)


def test_it_is_the_first_input_of_the_first_column_to_end_as_it_was_for_the_caller():
    early = column(ended_at=5, refused_at={3: 2, 1: 4})
    late = column(ended_at=7, refused_at={2: 1, 0: 6})

    with closing(Archive()) as archive:
        archive.add_entries(entries_of(expanded(late) + expanded(early)))
        (inputs,) = archive.requests()

    assert place_of(min(inputs, key=_precedence)).input == 1
