"""Seeded text that compresses about as English does: 2.4 times, with zlib, on a large sample."""

import random
from functools import cache
from itertools import accumulate

_LETTERS = dict(
    zip(
        "etaoinshrdlcumwfgypbvk",
        (127, 91, 82, 75, 70, 67, 63, 61, 60, 43, 40, 28, 28, 24, 24, 22, 20, 20, 19, 15, 10, 8),
        strict=True,
    )
)
_WORDS = 5000


@cache
def _vocabulary():
    """Made-up words by Zipf's law, with the common ones short, and their running weights."""
    chance, words = random.Random(0), []
    for rank in range(1, _WORDS + 1):
        length = max(2, round(chance.gauss(1 + 0.5 * rank.bit_length(), 1)))
        word = "".join(chance.choices(list(_LETTERS), list(_LETTERS.values()), k=length))
        words.append(word + chance.choices(("", ",", "."), (90, 5, 5))[0])
    return words, list(accumulate(1 / rank for rank in range(1, _WORDS + 1)))


def prose(seed, size):
    """Exactly `size` bytes, which need no escaping in JSON."""
    words, weights = _vocabulary()
    chosen = random.Random(seed).choices(words, cum_weights=weights, k=size // 3 + 1)
    return " ".join(chosen)[:size]
