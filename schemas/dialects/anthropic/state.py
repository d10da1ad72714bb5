"""Where Anthropic's requests name what is stored in an account."""

from __future__ import annotations

from collections.abc import Iterator

from ...bodies.fingerprint import Json
from ..state import Reference, fields_in, host_of, miscased, referring, referring_or_holding
from ..values import objs, text_of

_ID_FIELDS = {
    *("file_id", "file_ids", "previous_message_id", "scope_id", "container_id", "tunnel_id"),
    *("agent_id", "environment_id", "memory_store_id", "user_profile_id", "vault_ids"),
}
_CALLERS_DATA = {"input", "input_schema", "input_examples", "schema", "metadata"}
# An MCP server on one of these is reached through a tunnel of the account's.
_TUNNEL_HOSTS = (".anthropic.com", ".claude.com", ".claude.ai")
_is_miscased = miscased({*_ID_FIELDS, "container", "id", "skills", "type", "mcp_servers", "url"})


def references(body: Json) -> Iterator[Reference]:
    for name, value in fields_in(body, opaque=_CALLERS_DATA):
        if name in _ID_FIELDS:
            yield from referring(name, value)
        elif _is_miscased(name):
            yield Reference(field=name)
        elif name == "container":
            yield from referring_or_holding(name, value)
        elif name == "skills":
            for skill in objs(value):
                if skill.get("type") != "anthropic":  # Those are public.
                    yield Reference(field="a custom skill")
        elif name == "mcp_servers":
            for server in objs(value):
                host = host_of(text_of(server.get("url")))
                if not host or f".{host}".endswith(_TUNNEL_HOSTS):
                    yield Reference(field="an MCP tunnel")
