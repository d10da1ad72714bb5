"""The routes that `--upstream` or a provider's usual key stands for."""

from __future__ import annotations

import os
from typing import Any
from urllib.parse import urlsplit

from ...schemas.dialects.base import Dialect, Service
from ...schemas.dialects.table import DEFAULT_DIALECT, DIALECTS
from ...schemas.dialects.values import obj
from ...schemas.settings.environment import SetupError


def _services() -> list[tuple[Dialect, Service]]:
    """Each dialect whose makers host it, with that service."""
    return [(dialect, dialect.service) for dialect in DIALECTS.values() if dialect.service]


def _service_route(dialect: Dialect, service: Service, key_variable: str | None) -> dict[str, Any]:
    """The settings of a route to a dialect's own service."""
    kind = {} if dialect is DEFAULT_DIALECT else {"kind": dialect.kinds[0].name}
    return {**kind, "base_url": service.base_url, "api_key_env": key_variable}


_USUAL_KEYS = " or ".join(service.key_variables[0] for _, service in _services())
NO_PROVIDER = (
    f"No provider is set. Pass --upstream URL, set {_USUAL_KEYS}, or add a route "
    "to carpool.toml. `carpool demo` needs none."
)
UPSTREAM_KEY = "CARPOOL_UPSTREAM_KEY"
# What `carpool init` writes when no key is set.
OPENAI_ROUTE: dict[str, Any] = {
    dialect.name: _service_route(dialect, service, service.key_variables[0])
    for dialect, service in _services()
    if dialect is DEFAULT_DIALECT
}


def with_written(made: dict[str, Any], written: dict[str, Any]) -> dict[str, Any]:
    """Routes that a flag or a key has made, with the settings that were written under their names.

    Limits and keys that were written for another address would be wrong here.
    """

    def settings_for(name: str) -> dict[str, Any]:
        own, address = obj(written.get(name)), made[name]["base_url"]
        if str(own.get("base_url", address)).rstrip("/") == address.rstrip("/"):
            return {key: value for key, value in own.items() if key != "fallback"}
        return {key: value for key, value in own.items() if key == "embedding_ttl_s"}

    def adjusted(name: str) -> dict[str, Any]:
        own, given = settings_for(name), {key: value for key, value in made[name].items() if value}
        return own | given | ({"api_key_env": None} if "api_key_file" in own else {})

    return {name: adjusted(name) for name in made}


def _first_set(variables: tuple[str, ...]) -> str | None:
    return next((name for name in variables if os.environ.get(name)), None)


def upstream_route(url: str) -> dict[str, Any]:
    """The `routes` table that `--upstream` stands for."""
    try:
        parts = urlsplit(url)
    except ValueError:
        parts = None
    if not parts or parts.scheme not in ("http", "https") or not parts.hostname:
        raise SetupError("--upstream must be an address such as http://127.0.0.1:11434/v1")
    key_variable = _first_set((UPSTREAM_KEY,))
    for dialect, service in _services():
        # One company's key must not go to another, or to a local program, because it is set.
        if parts.hostname == service.host:
            key_variable = key_variable or _first_set(service.key_variables)
            if dialect.is_service_path(parts.path):
                return {"main": _service_route(dialect, service, key_variable)}
    base_url = url if parts.path.strip("/") else f"{url.rstrip('/')}/v1"
    return {"main": {"base_url": base_url, "api_key_env": key_variable}}


def routes_from_keys() -> dict[str, Any]:
    """A `routes` table with a route to each service whose usual key is in the environment."""
    # The SDKs' variables for a base URL are not read: in a shell they may name Carpool itself.
    routes: dict[str, Any] = {}
    for dialect, service in _services():
        if key_variable := _first_set(service.key_variables):
            routes[dialect.name] = _service_route(dialect, service, key_variable)
    return routes
