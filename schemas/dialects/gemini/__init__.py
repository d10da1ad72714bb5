"""Google's Gemini API."""

from .dialect import Gemini

__all__ = ["Gemini"]
