"""Lists and data frames, from a program or a notebook."""

import asyncio
import sys

import numpy as np
import pandas
import pyarrow
import pytest
import structlog

from carpool.workflows.ingest import RowsFailed, embed_texts, map_rows
from carpool.workflows.simulator import answer_for
from tests.rigs.commands import home as home
from tests.rigs.commands import run
from tests.workflows.ingest.rig import on_the_shared_loop, texts, vectors_for

NOTEBOOK = """
import asyncio, sys
from carpool.workflows.ingest import embed_texts

async def cell():
    print(embed_texts(["tea", "milk", "tea"], model="sim-embed", upstream=sys.argv[1]).tolist())

asyncio.run(cell())
"""


@pytest.fixture(autouse=True)
def usual_log():
    yield
    structlog.reset_defaults()


def call(rig, function, *args, **options):
    """In a thread, because the provider is on this loop."""
    own = {"config": rig.cluster.config, "data_dir": rig.cluster.folder}
    return asyncio.to_thread(function, *args, **own, **options)


@on_the_shared_loop
@pytest.mark.parametrize(
    "holder",
    [
        list,
        np.array,
        pandas.Series,
        pyarrow.array,
        lambda own: [{"Text": each, "other": object()} for each in own],
        lambda own: pandas.DataFrame({"id": [None] * 3, "text": own}, index=[9, 9, 1]),
        lambda own: pyarrow.table({"text": own}),
    ],
)
async def test_texts_give_an_array_in_their_order(rig, holder):
    a, b = texts(2)
    vectors = await call(rig, embed_texts, holder([a, b, a]), model="sim-embed")
    assert (vectors.dtype, vectors.tolist()) == (np.float32, vectors_for([a, b, a]))
    assert rig.billed == 2


@on_the_shared_loop
async def test_a_failed_row_raises_unless_it_is_allowed_and_then_keeps_its_place(rig):
    a, b = texts(2)
    with pytest.raises(RowsFailed, match=r"1 of 3 rows failed.*position 1: The text is empty"):
        await call(rig, embed_texts, [a, None, b], model="sim-embed")
    vectors = await call(rig, embed_texts, [a, None, b], model="sim-embed", max_errors=1)
    assert np.isnan(vectors[1]).all() and vectors[[0, 2]].tolist() == vectors_for([a, b])


@on_the_shared_loop
async def test_rows_come_back_as_they_were_given_and_are_paid_for_once(rig):
    a, b = texts(2)
    ask = {"model": "sim-chat", "prompt": "Tag {{ text }}", "max_errors": 1}
    frame = pandas.DataFrame({"text": [a, None, b]}, index=[7, 7, 3])
    got = await call(rig, map_rows, frame, **ask)
    first, gap, last = got["answer"]
    assert list(got.index) == [7, 7, 3] and "answer" not in frame and pandas.isna(gap)
    assert first.startswith(answer_for(f"Tag {a}")) and last.startswith(answer_for(f"Tag {b}"))
    assert await call(rig, map_rows, [b], **ask) == [{"text": b, "answer": last}]
    table = await call(rig, map_rows, pyarrow.table({"text": [a]}), **ask)
    assert (table.to_pylist(), rig.provider.stats.calls) == ([{"text": a, "answer": first}], 2)


@pytest.mark.timeout(300)
@pytest.mark.long
async def test_inside_a_running_loop_with_no_carpool_running(provider, home):
    ran = await run("-c", NOTEBOOK, provider.url, command=[sys.executable])
    assert ran == (0, f"{vectors_for(['tea', 'milk', 'tea'])}\n", "")
    assert provider.stats.inputs == 2
