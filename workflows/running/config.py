"""Loading the settings: flags first, then `CARPOOL_*` variables, then the file."""

from __future__ import annotations

import tomllib
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from platformdirs import user_data_path
from pydantic import ValidationError
from pydantic_settings import EnvSettingsSource, SettingsError

from ...schemas.dialects.values import obj
from ...schemas.errors import describe
from ...schemas.settings.environment import SetupError
from ...schemas.settings.models import Settings
from .misspellings import check_variables, hint
from .upstreams import NO_PROVIDER, routes_from_keys, upstream_route, with_written

DEFAULT_FILE = Path("carpool.toml")
_LOOPBACKS = ("localhost", "127.0.0.1", "::1", "0.0.0.0")


def load_settings(
    config: Path | None, upstream: str | None = None, workload: str | None = None
) -> Settings:
    """Read and check the settings. Raises SetupError, which names what to change."""
    check_variables()
    try:
        values = _merged(_read(config), EnvSettingsSource(Settings)())
    except SettingsError as error:
        raise SetupError(f"A CARPOOL_* variable cannot be read: {error}") from None
    written = obj(values.get("routes"))
    if upstream:
        values["routes"] = with_written(upstream_route(upstream), written)
    elif not any("base_url" in obj(each) for each in written.values()):
        values["routes"] = written | with_written(routes_from_keys(), written)
    if workload:
        values["workload"] = workload
    return validated(values)


def validated(values: dict[str, Any]) -> Settings:
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        raise SetupError(f"Invalid settings. {describe(error)}.{hint(error)}") from None


def data_folder(given: Path | None) -> Path:
    return given or user_data_path("carpool")


def choose_tenant(settings: Settings, given: str | None) -> str:
    tenants = settings.all_tenants
    if given or "default" in tenants or len(tenants) == 1:
        return given or ("default" if "default" in tenants else next(iter(tenants)))
    raise SetupError(f"Name a tenant with --tenant: {', '.join(tenants)}")


def text_of_file(config: Path | None) -> str:
    """The settings file as it is written. Empty if it cannot be read."""
    try:
        return (config or DEFAULT_FILE).read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""


def _read(config: Path | None) -> dict[str, Any]:
    if config is None and not DEFAULT_FILE.exists():
        return {}
    path = config or DEFAULT_FILE
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SetupError(f"{path} is not UTF-8. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise SetupError(f"{path} is not valid TOML: {error}") from None
    except RecursionError:
        raise SetupError(f"{path} is nested too deeply") from None


def _merged(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    """`base` with the values of `over`, table by table.

    pydantic-settings merges only as it validates, and would merge `--upstream` into the other
    routes. Here routes are replaced, or made from keys, between the two steps.
    """
    return base | {
        name: _merged(obj(base.get(name)), obj(value)) if obj(value) else value
        for name, value in over.items()
    }


def need_routes(settings: Settings) -> None:
    """Raises SetupError unless there are routes with their keys, before the wait for a broker."""
    if not settings.routes:
        raise SetupError(NO_PROVIDER)
    for name, route in settings.routes.items():
        if secret := route.api_key(name):
            secret.read()


def check_not_itself(settings: Settings, host: str, port: int) -> None:
    """Raises SetupError if a route points here. A gateway finds longer loops by the Via header."""
    for name, route in settings.routes.items():
        address = urlsplit(route.base_url)
        here = address.hostname == host or (
            address.hostname in _LOOPBACKS and host in (*_LOOPBACKS, "::")
        )
        if here and port == (address.port or {"http": 80, "https": 443}[address.scheme]):
            raise SetupError(
                f"The route {name} points at Carpool itself ({route.base_url}). Give Carpool the "
                "provider's address, and your programs Carpool's."
            )
