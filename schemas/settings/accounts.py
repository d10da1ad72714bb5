"""Which routes lead to one provider account, where each user could read what another has stored."""

from __future__ import annotations

from contextlib import suppress
from ipaddress import ip_address
from typing import NamedTuple
from urllib.parse import urlsplit

from .environment import SetupError
from .routes import Route


class Account(NamedTuple):
    """How a route reaches its account. It holds the key, so it is never published or logged."""

    host: str
    port: int
    key: str | None

    def may_be(self, other: Account) -> bool:
        # One provider answers under many addresses, so with two keys only the keys are compared.
        if self.key and other.key:
            return self.key == other.key
        # A server that asks for no key has one store for all who call it.
        return (self.host, self.port) == (other.host, other.port)


def account_of(name: str, route: Route) -> Account:
    parts, secret = urlsplit(route.base_url), route.api_key(name)
    # A command may run without the workers' keys, and then knows only their names.
    key = secret and f"${secret.source}"
    with suppress(SetupError):
        key = secret and secret.read()
    usual_port = parts.port in (None, 80, 443)
    return Account(
        host=_one_spelling(parts.hostname or ""), port=0 if usual_port else parts.port or 0, key=key
    )


def _one_spelling(host: str) -> str:
    host = host.rstrip(".")
    with suppress(ValueError):
        address = ip_address(host)
        return "localhost" if address.is_loopback or address.is_unspecified else str(address)
    return host
