"""OpenAI's API, as spoken by OpenAI, by Azure, and by the servers that copy it."""

from ..base import unpack
from . import embeddings
from .dialect import OpenAI

__all__ = ["OpenAI"]

# tests/client/test_turns.py replaces `unpack` here, to count the vectors that are rendered.
embeddings.unpack = lambda packed: unpack(packed)  # pyright: ignore
