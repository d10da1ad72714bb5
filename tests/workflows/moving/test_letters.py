"""Which dead letters a move carries."""

import time

import pytest

from carpool.schemas.stored.control import Redriven
from carpool.workflows.admin.announcing import announcing
from carpool.workflows.moving import move
from tests.workflows.moving.rig import target


@pytest.mark.long
async def test_only_letters_that_were_sent_again_are_left_behind(
    carpool, kafka, provider, tmp_path
):
    old, began = await carpool(gateways=0), time.time()
    await old.produce(b"Never sent again", b"Sent again")
    await old.events(old.topics.dead_letters, at_least=2)
    async with announcing(old.settings, old.folder) as control:
        # It is about an earlier letter at that offset, which the log has lost.
        await control.announce(Redriven(at=began - 60, letters=[0]))
        await control.announce(Redriven(at=time.time(), letters=[1]))
    await old.workers.pop().stop()

    async with target(kafka, provider, tmp_path, 2) as new:
        await move.migrate(old.settings, old.folder, new.settings, new.folder)

        letters = await new.events(new.topics.dead_letters)
        assert [each["event"] for each in letters] == ["Never sent again"]
