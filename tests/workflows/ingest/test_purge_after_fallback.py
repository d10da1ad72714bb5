"""A purge goes by the model of the answer that is stored now."""

from carpool.schemas.stored.answer import Answer, write_answer
from carpool.schemas.stored.control import Purge
from carpool.streams.runtime.index import SqliteIndex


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
