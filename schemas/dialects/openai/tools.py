"""Finding the tools of an OpenAI request, wherever it declares them."""

from __future__ import annotations

from typing import cast

from ...bodies.fingerprint import Json
from ..values import obj, objs, text_of

# Tools that cannot act at the provider. Any other type might, so it is assumed to.
CALLER_TOOLS = ("function", "custom", "namespace", "computer", "local_shell", "apply_patch")
READING_TOOLS = ("web_search", "file_search", "clock")
# `remove` lists tools that are taken away. The others hold the caller's own data or schemas.
_NOT_DECLARATIONS = ("remove", "arguments", "input_schema", "parameters", "schema", "annotations")
# The caller runs these, or they only read. Any other call might act, so it is assumed to.
_HARMLESS_CALLS = (
    *("function", "custom", "computer", "local_shell", "apply_patch"),
    *("web_search", "file_search", "tool_search", "clock"),
)


def is_call_that_may_act(item: Json) -> bool:
    """Whether an output item is the provider's own call of a tool that may change something."""
    kind = text_of(item.get("type"))
    return kind.endswith("_call") and not kind.startswith(_HARMLESS_CALLS)


def only_informs(item: Json) -> bool:
    """Whether an output item is known to be a step towards the answer, and no part of it."""
    steps = ("reasoning", "compaction", "tool_search", *READING_TOOLS)
    return text_of(item.get("type")).startswith(steps)


def may_act(tool: Json) -> bool:
    """Whether the provider runs this tool itself, and it may change something."""
    return not text_of(tool.get("type")).startswith(CALLER_TOOLS + READING_TOOLS)


def listed(body: Json) -> list[Json]:
    """The request's own list as flat `{type, name, parameters}`, from any of three spellings."""
    tools = [_flat(tool) for tool in objs(body.get("tools"))]
    return tools + [{"type": "function"} | legacy for legacy in objs(body.get("functions"))]


def added(items: object) -> list[Json]:
    """The tools that input items or messages add. New kinds of item appear often, so none is
    looked for by name."""
    found: list[Json] = []
    for item in objs(items):
        if item.get("type", "message") != "message" or "tools" in item:
            _search(item, found)
    return found


def members(tools: list[Json]) -> list[Json]:
    """The tools inside namespaces, at any depth."""
    found: list[Json] = []
    while tools := [_flat(member) for tool in tools for member in objs(tool.get("tools"))]:
        found += tools
    return found


def _flat(tool: Json) -> Json:
    """Chat completions nest a tool's fields under the name of its type."""
    kind = tool.get("type")
    return tool | obj(tool.get(text_of(kind))) | {"type": kind}


def _search(item: Json, found: list[Json]) -> None:
    # Each value, and whether it lies under a field such as `tools`.
    pending: list[tuple[object, bool]] = [(item, False)]
    while pending:
        value, among_tools = pending.pop()
        if isinstance(value, list):
            pending += [(each, among_tools) for each in cast(list[object], value)]
        elif node := obj(value):
            if node.get("type") == "mcp" or (among_tools and "type" in node):
                found.append(_flat(node))
                continue
            pending += [
                (each, among_tools or name.endswith(("tool", "tools")))
                for name, each in node.items()
                if name not in _NOT_DECLARATIONS
            ]
