"""Who is calling, and whether they may."""

from __future__ import annotations

import hmac
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from hashlib import sha256
from ipaddress import ip_address
from typing import NamedTuple
from urllib.parse import urlsplit

from aiohttp import HttpVersion11
from aiohttp.web import BaseRequest

from ..schemas.dialects import DIALECTS
from ..schemas.errors import Refusal
from ..schemas.settings.environment import Secret, SetupError
from ..schemas.settings.models import Settings
from ..schemas.stored.control import VIA

# What proxies, tunnels and CDNs add. `Via` is judged by its value.
_PROXY_HEADER = re.compile(
    r"(x-)?forwarded(-.*)?|.*-(real|client|connecting)-ip|client-ip|cdn-loop|cf-ray"
    r"|(x-original|x-envoy|x-proxy|tailscale|ngrok)-.*",
    re.IGNORECASE,
)
_WORKERS_VIA = re.compile(rf"1\.1 {VIA}[\w-]+")
SIGNATURE = "carpool_signature"  # The last parameter of a signed link.


class Identity(NamedTuple):
    tenant: str
    key_name: str | None = None


def _hashed(key: str) -> bytes:
    # Keys are looked up by their hashes, so the time taken says nothing about any key.
    return sha256(key.encode(errors="surrogateescape")).digest()


def _signature(hashed_key: bytes, link: str) -> str:
    return hmac.new(hashed_key, link.encode(errors="surrogateescape"), sha256).hexdigest()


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


class _KeyReader:
    """Finds a caller's key wherever the SDKs of any dialect put it."""

    def __init__(self) -> None:
        self._headers = [name for each in DIALECTS.values() for name in each.key_headers]
        self.parameters = [name for each in DIALECTS.values() for name in each.key_parameters]

    def keys_of(self, request: BaseRequest) -> Iterator[bytes]:
        """The hash of each key that it has. A proxy on the way may have added one of its own."""
        headers = request.headers
        scheme, _, token = headers.get("authorization", "").partition(" ")
        for key in (*map(headers.get, self._headers), scheme.lower() == "bearer" and token.strip()):
            if key:
                yield _hashed(key)
        for name in self.parameters:
            if key := request.query.get(name):
                yield _hashed(key)


class Access:
    """The tenants' keys and the admin's. With no keys, only this machine's programs may call."""

    def __init__(self, settings: Settings) -> None:
        """Raises SetupError if a key is missing or used twice."""
        reader = _KeyReader()
        self._keys_of, self.key_parameters = reader.keys_of, reader.parameters
        self._keys: dict[bytes, Identity] = {}
        for tenant, rules in settings.tenants.items():
            for name, source in rules.key_sources.items():
                hashed = _hashed(Secret(source, f"tenants.{tenant}").read())
                if hashed in self._keys:
                    raise SetupError(f"tenants.{tenant}: {source} holds a key that is used twice")
                self._keys[hashed] = Identity(tenant=tenant, key_name=name)
        admin = settings.gateway.admin_key
        self._admin = _hashed(admin.read()) if admin else b""
        self._has_tenants = bool(settings.tenants)
        tenants = settings.all_tenants
        only = next(iter(tenants)) if len(tenants) == 1 else "default"
        self._anyone = Identity(only) if only in tenants and not self._keys else None

    def check_host(self, host: str) -> None:
        """Raises SetupError if listening there would let strangers in without a key."""
        if not self._keys and not is_loopback(host):
            raise SetupError(
                f"Anyone who can reach {host} could spend through this gateway. Give a tenant an "
                "api_key_env, or use --host 127.0.0.1."
            )

    def identify(self, request: BaseRequest) -> Identity:
        """The caller's tenant. Raises Refusal if it has none."""
        if self._anyone:
            _check_local(request)
            return self._anyone
        for key in self._keys_of(request):
            if identity := self._keys.get(key):
                return identity
        link, _, signature = request.raw_path.rpartition(f"&{SIGNATURE}=")
        if link and request.method == "POST":
            for key, identity in self._keys.items():
                if hmac.compare_digest(_hashed(signature), _hashed(_signature(key, link))):
                    return identity
        raise Refusal("unauthorized", "The API key is missing, or is not one of Carpool's")

    def signed(self, link: str, identity: Identity) -> str:
        """A path and query that take a POST as this caller, with no key.

        Gemini's SDKs send none with the chunks of an upload. Any gateway can check the signature.
        """
        key = next((key for key, each in self._keys.items() if each == identity), None)
        return link if key is None else f"{link}&{SIGNATURE}={_signature(key, link)}"

    def check_page(self, request: BaseRequest) -> None:
        """The dashboard's page holds no data, and must load in order to ask for a key."""
        if not self._admin and not self._keys:
            _check_direct(request)

    @property
    def lacks_admin_key(self) -> bool:
        """Whether the dashboard needs a key, and none is set."""
        return self._has_tenants and not self._admin

    @property
    def needs_keys(self) -> bool:
        return bool(self._keys)

    def check_admin(self, request: BaseRequest) -> None:
        """Raises Refusal unless the caller may see every tenant's figures."""
        if not self._admin and not self._has_tenants:
            return _check_local(request)
        if not self._admin or self._admin not in self._keys_of(request):
            raise Refusal("unauthorized", "The admin key is missing or wrong")


class MetricsAccess:
    """Metrics name routes and dollars, and a worker's say as much as a gateway's."""

    def __init__(self, settings: Settings, *, gateway: bool) -> None:
        self._gateway = gateway
        self._keys_of = _KeyReader().keys_of
        self._keyed = any(tenant.key_sources for tenant in settings.tenants.values())
        # A worker needs the key for nothing else, so it starts without.
        self._admin = b""
        with suppress(SetupError):
            if admin := settings.gateway.admin_key:
                self._admin = _hashed(admin.read())

    def check(self, request: BaseRequest) -> None:
        if self._admin and self._admin in self._keys_of(request):
            return
        if self._keyed and self._admin:
            raise Refusal("unauthorized", "The admin key is missing or wrong")
        if self._keyed:
            raise Refusal("unauthorized", "Set gateway.admin_key_env, and its variable here")
        if self._gateway:
            _check_local(request)


def _check_local(request: BaseRequest) -> None:
    """With no keys, any web page that the user opens could otherwise spend their money."""
    headers = request.headers
    host, origin = headers.get("host", "localhost"), headers.get("origin")
    if not _names_loopback(host) or (origin is not None and origin.partition("://")[2] != host):
        raise Refusal("forbidden", "Without API keys, only programs on this machine may call")
    _check_direct(request)


def _check_direct(request: BaseRequest) -> None:
    """A proxy on this machine would make everyone who can reach it look local."""
    headers = request.headers
    if (
        # By default nginx adds no header, but long spoke only HTTP/1.0, which no SDK does.
        request.version < HttpVersion11
        or any(map(_is_proxy_header, headers))
        # A worker's own is let through, to be told if its route points at Carpool itself.
        or not all(map(_WORKERS_VIA.fullmatch, headers.getall("via", ())))
    ):
        raise Refusal(
            "forbidden",
            "Without API keys, Carpool refuses requests that came through a proxy or use HTTP/1.0. "
            "Give a tenant an api_key_env.",
        )


@lru_cache(maxsize=256)
def _is_proxy_header(name: str) -> bool:
    return bool(_PROXY_HEADER.fullmatch(name))
