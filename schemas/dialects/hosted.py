"""Signs in an answer that the provider ran a tool, whatever the request seemed to offer it."""

from __future__ import annotations

from ..bodies.fingerprint import Json
from .base import obj, objs, text_of

# The caller runs these, or they only read. Any other call might act, so it is assumed to.
_HARMLESS_CALLS = (
    *("function", "custom", "computer", "local_shell", "apply_patch"),
    *("web_search", "file_search", "tool_search", "clock"),
)


def ran_a_tool(data: Json) -> bool:
    """`data` is a whole answer or one event of a stream, in any dialect."""
    if "choices" in data:
        return any(map(_choice_ran_a_tool, objs(data["choices"])))
    if "candidates" in data:
        contents = (obj(candidate.get("content")) for candidate in objs(data["candidates"]))
        parts = (part for content in contents for part in objs(content.get("parts")))
        return any("executableCode" in part or "codeExecutionResult" in part for part in parts)
    items = data.get("item") or data.get("output") or obj(data.get("response")).get("output")
    kinds = (text_of(item.get("type")) for item in objs(items))
    return any(kind.endswith("_call") and not kind.startswith(_HARMLESS_CALLS) for kind in kinds)


def _choice_ran_a_tool(choice: Json) -> bool:
    # Groq's field. Chat completions have no standard one.
    return bool(obj(choice.get("delta") or choice.get("message")).get("executed_tools"))
