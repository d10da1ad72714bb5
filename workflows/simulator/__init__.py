"""A simulated AI provider whose answers can be checked, for the demo, tests and benchmarks."""

from .answers import answer_for, floats_for, tokens_in, vector_for
from .call import Call
from .gemini_dialect import gemini_error
from .openai_dialect import openai_error
from .replies import answer_body, drop_connection, error_for, send_frames, stream_frames
from .server import Hook, Simulator, Stats

__all__ = [
    "Call",
    "Hook",
    "Simulator",
    "Stats",
    "answer_body",
    "answer_for",
    "drop_connection",
    "error_for",
    "floats_for",
    "gemini_error",
    "openai_error",
    "send_frames",
    "stream_frames",
    "tokens_in",
    "vector_for",
]
