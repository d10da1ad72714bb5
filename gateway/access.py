"""Who is calling, and whether they may."""

from __future__ import annotations

from contextlib import suppress
from functools import lru_cache
from hashlib import sha256
from ipaddress import ip_address
from typing import NamedTuple
from urllib.parse import urlsplit

from aiohttp.web import BaseRequest

from ..schemas.environment import SetupError, secret
from ..schemas.errors import Refusal
from ..schemas.settings import Settings


class Identity(NamedTuple):
    tenant: str
    key_name: str | None = None


def _hashed(key: str) -> bytes:
    # Keys are looked up by their hashes, so the time taken says nothing about any key.
    return sha256(key.encode(errors="surrogateescape")).digest()


@lru_cache(maxsize=64)
def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return host.lower() == "localhost" or ip_address(host).is_loopback
    return False


@lru_cache(maxsize=64)
def _names_loopback(authority: str) -> bool:
    with suppress(ValueError):
        return is_loopback(urlsplit(f"//{authority}").hostname or "")
    return False


class Access:
    def __init__(self, settings: Settings) -> None:
        self._keys: dict[bytes, Identity] = {}
        for tenant, rules in settings.tenants.items():
            for name, variable in rules.key_variables.items():
                hashed = _hashed(secret(variable, f"tenants.{tenant}"))
                if hashed in self._keys:
                    raise SetupError(f"tenants.{tenant}: {variable} holds a key that is used twice")
                self._keys[hashed] = Identity(tenant, name)
        admin = settings.gateway.admin_key_env
        self._admin = admin and _hashed(secret(admin, "gateway.admin_key_env"))
        self._has_tenants = bool(settings.tenants)
        tenants = settings.all_tenants
        only = next(iter(tenants)) if len(tenants) == 1 else "default"
        self._anyone = Identity(only) if only in tenants and not self._keys else None

    def check_host(self, host: str) -> None:
        if not self._keys and not is_loopback(host):
            raise SetupError(
                f"Anyone who can reach {host} could spend through this gateway. Give a tenant an "
                "api_key_env, or use --host 127.0.0.1."
            )

    def identify(self, request: BaseRequest) -> Identity:
        if self._anyone:
            _check_local(request)
            return self._anyone
        if (identity := self._keys.get(_hashed(_key_of(request)))) is None:
            raise Refusal("unauthorized", "The API key is missing, or is not one of Carpool's")
        return identity

    def check_admin(self, request: BaseRequest) -> None:
        if not self._admin and not self._has_tenants:
            return _check_local(request)
        if not self._admin:
            raise Refusal("unauthorized", "Set gateway.admin_key_env to open the dashboard")
        if _hashed(_key_of(request)) != self._admin:
            raise Refusal("unauthorized", "The admin key is missing or wrong")


def _key_of(request: BaseRequest) -> str:
    headers = request.headers
    scheme, _, token = headers.get("authorization", "").partition(" ")
    bearer = token.strip() if scheme.lower() == "bearer" else ""
    return (
        headers.get("api-key")
        or headers.get("x-goog-api-key")
        or bearer
        or request.query.get("key", "")
    )


def _check_local(request: BaseRequest) -> None:
    """With no keys, any web page that the user opens could otherwise spend their money."""
    headers = request.headers
    host, origin = headers.get("host", "localhost"), headers.get("origin")
    if not _names_loopback(host) or (origin is not None and origin.partition("://")[2] != host):
        raise Refusal("forbidden", "Without API keys, only programs on this machine may call")
