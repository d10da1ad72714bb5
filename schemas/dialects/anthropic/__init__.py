"""Anthropic's Messages API, as spoken by Anthropic and by the servers that copy it."""

from .dialect import Anthropic

__all__ = ["Anthropic"]
