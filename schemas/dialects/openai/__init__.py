"""OpenAI's API, as spoken by OpenAI, by Azure, and by the servers that copy it."""

from .dialect import OpenAI

__all__ = ["OpenAI"]
