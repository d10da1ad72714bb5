import random

from carpool.workflows.ingest.numbering import Numbering, digests_of


def test_it_agrees_with_a_dict():
    chance, numbering, known = random.Random(1), Numbering(), {}
    for _ in range(200):
        names = [str(chance.randrange(20_000)) for _ in range(chance.choice([0, 1, 30, 900]))]
        numbers, is_first = numbering.number(digests_of(names))
        for name, number, first in zip(names, numbers, is_first, strict=True):
            assert first == (name not in known)
            assert known.setdefault(name, number) == number
    assert sorted(known.values()) == list(range(numbering.count))
