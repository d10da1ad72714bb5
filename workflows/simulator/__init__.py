"""A simulated AI provider whose answers can be checked, for the demo, tests and benchmarks."""

from .answers import answer_for, floats_for, tokens_in, vector_for
from .anthropic_dialect import anthropic_error
from .batches import BatchRules
from .call import Call, form_of
from .gemini_dialect import gemini_error
from .lookups import score_for
from .media import speech_for
from .openai_dialect import REASONER, openai_error
from .replies import answer_body, drop_connection, error_for, send_frames, stream_frames
from .server import Hook, Simulator, Stats
from .tiers import PRICE

__all__ = [
    "PRICE",
    "REASONER",
    "BatchRules",
    "Call",
    "Hook",
    "Simulator",
    "Stats",
    "answer_body",
    "answer_for",
    "anthropic_error",
    "drop_connection",
    "error_for",
    "floats_for",
    "form_of",
    "gemini_error",
    "openai_error",
    "score_for",
    "send_frames",
    "speech_for",
    "stream_frames",
    "tokens_in",
    "vector_for",
]
