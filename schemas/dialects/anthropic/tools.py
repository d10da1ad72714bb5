"""Finding the tools of an Anthropic request, wherever it declares them."""

from __future__ import annotations

import re

from ...bodies.fingerprint import Json
from ..values import objs, text_of

# Tools that cannot act at the provider, by their type without its date. Any other might.
CALLER_TOOLS = {
    *("custom", "bash", "text_editor", "memory", "wait"),
    *("computer", "computer_toolset", "browser_toolset"),
}
READING_TOOLS = {
    *("web_search", "web_fetch", "advisor", "tool_search_tool_regex", "tool_search_tool_bm25"),
}
_DATE = re.compile(r"_\d{8}$")


def kind_of(tool: Json) -> str:
    kind = tool.get("type") or "custom"
    return _DATE.sub("", text_of(kind))


def tools_in(body: Json) -> list[Json]:
    """Those in `tools`, and those that a message adds."""
    found = objs(body.get("tools"))
    for message in objs(body.get("messages")):
        for holder in (message, *objs(message.get("content"))):
            for name in ("tools", "tool"):
                for tool in objs(holder.get(name)):
                    found += objs(tool.get("definition", tool))
    return [tool for tool in found if not kind_of(tool).endswith("_reference")]
