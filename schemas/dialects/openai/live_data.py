"""Telling whether an answer may depend on more than its request, such as on a web search."""

from __future__ import annotations

import re

from ...bodies.fingerprint import Json
from ..values import objs, text_of

# Fields that are known to fetch nothing, or whose tools are looked at one by one.
_KNOWN_FIELDS = frozenset(
    {
        *("model", "messages", "input", "instructions", "stream", "stream_options", "n", "seed"),
        *("temperature", "top_p", "stop", "frequency_penalty", "presence_penalty", "logit_bias"),
        *("max_tokens", "max_completion_tokens", "max_output_tokens", "max_tool_calls"),
        *("logprobs", "top_logprobs", "reasoning", "reasoning_effort", "verbosity", "prediction"),
        *("response_format", "text", "modalities", "audio", "image", "moderation", "include"),
        *("tools", "tool_choice", "parallel_tool_calls", "functions", "function_call"),
        *("store", "metadata", "user", "safety_identifier", "service_tier", "storage_routing"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "truncation"),
        *("previous_response_id", "context_management", "access_programs", "background"),
        "web_search_options",
        # vLLM, llama.cpp and Ollama.
        *("top_k", "min_p", "typical_p", "repetition_penalty", "repeat_penalty", "repeat_last_n"),
        *("min_tokens", "n_predict", "ignore_eos", "stop_token_ids", "bad_words", "documents"),
        *("structured_outputs", "guided_json", "guided_choice", "guided_regex", "guided_grammar"),
        *("grammar", "json_schema", "chat_template", "chat_template_kwargs", "cache_prompt"),
        *("cache_salt", "truncate_prompt_tokens", "skip_special_tokens", "add_generation_prompt"),
        *("continue_final_message", "keep_alive", "options", "think", "priority", "request_id"),
        # OpenRouter, Groq, Mistral, DeepSeek and Qwen.
        *("provider", "transforms", "usage", "top_a", "session_id", "include_reasoning"),
        *("reasoning_format", "random_seed", "safe_prompt", "thinking", "enable_thinking"),
        "thinking_budget",
    }
)
# The two lists below only take sharing away, or give a search the name that settings know it by.
_SEARCHING_MODEL = re.compile(r":online$|(?:^|[/-])(?:compound|sonar|search)(?:$|[-:])")
_SOURCES = ("citations", "search_results", "annotations", "context", "executed_tools")


def unknown_fields(body: Json) -> list[str]:
    if _KNOWN_FIELDS.issuperset(body):
        return []
    return [name for name, value in body.items() if name not in _KNOWN_FIELDS and value is not None]


def searches(body: Json) -> dict[str, str]:
    """The searches that a request asks for outside `tools`: each field, and its tool's name."""
    found: dict[str, str] = {}
    if _SEARCHING_MODEL.search(text_of(body.get("model"))):
        found["model"] = "web_search"
    if body.get("web_search_options") is not None:
        found["web_search_options"] = "web_search"
    if "plugins" in body and any(each.get("id") == "web" for each in objs(body["plugins"])):
        found["plugins"] = "web_search"
    if body.get("data_sources"):
        found["data_sources"] = "data_sources"
    return found


def cites_sources(holder: Json) -> bool:
    """Whether a chat answer or its message shows a search. A model may search unasked."""
    return not holder.keys().isdisjoint(_SOURCES) and any(map(holder.get, _SOURCES))
