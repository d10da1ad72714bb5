"""Loading the settings: flags first, then `CARPOOL_*` variables, then the file."""

from __future__ import annotations

import os
import tomllib
from collections.abc import Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args, get_origin
from urllib.parse import urlsplit

from platformdirs import user_data_path
from pydantic import BaseModel, ValidationError
from pydantic_settings import EnvSettingsSource, SettingsError

from ...schemas.dialects.base import Dialect, Service
from ...schemas.dialects.table import DEFAULT_DIALECT, DIALECTS
from ...schemas.dialects.values import obj
from ...schemas.errors import describe
from ...schemas.settings.environment import SetupError
from ...schemas.settings.models import Settings


def _services() -> list[tuple[Dialect, Service]]:
    """Each dialect whose makers host it, with that service."""
    return [(dialect, dialect.service) for dialect in DIALECTS.values() if dialect.service]


def _service_route(dialect: Dialect, service: Service, key_variable: str | None) -> dict[str, Any]:
    """The settings of a route to a dialect's own service."""
    kind = {} if dialect is DEFAULT_DIALECT else {"kind": dialect.kinds[0].name}
    return {**kind, "base_url": service.base_url, "api_key_env": key_variable}


DEFAULT_FILE = Path("carpool.toml")
_USUAL_KEYS = " or ".join(service.key_variables[0] for _, service in _services())
NO_PROVIDER = (
    f"No provider is set. Pass --upstream URL, set {_USUAL_KEYS}, or add a route "
    "to carpool.toml. `carpool demo` needs none."
)
UPSTREAM_KEY = "CARPOOL_UPSTREAM_KEY"
_LOOPBACKS = ("localhost", "127.0.0.1", "::1", "0.0.0.0")
# What `carpool init` writes when no key is set.
OPENAI_ROUTE: dict[str, Any] = {
    dialect.name: _service_route(dialect, service, service.key_variables[0])
    for dialect, service in _services()
    if dialect is DEFAULT_DIALECT
}


def load_settings(
    config: Path | None, upstream: str | None = None, workload: str | None = None
) -> Settings:
    """Read and check the settings. Raises SetupError, which names what to change."""
    _check_variables()
    try:
        values = _merged(_read(config), EnvSettingsSource(Settings)())
    except SettingsError as error:
        raise SetupError(f"A CARPOOL_* variable cannot be read: {error}") from None
    written = obj(values.get("routes"))
    if upstream:
        values["routes"] = _adjusted(upstream_route(upstream), written)
    elif not any("base_url" in obj(each) for each in written.values()):
        values["routes"] = written | _adjusted(routes_from_keys(), written)
    if workload:
        values["workload"] = workload
    return validated(values)


def _adjusted(made: dict[str, Any], written: dict[str, Any]) -> dict[str, Any]:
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


def validated(values: dict[str, Any]) -> Settings:
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        raise SetupError(f"Invalid settings. {describe(error)}.{_hint(error)}") from None


def data_folder(given: Path | None) -> Path:
    return given or user_data_path("carpool")


def choose_tenant(settings: Settings, given: str | None) -> str:
    tenants = settings.all_tenants
    if given or "default" in tenants or len(tenants) == 1:
        return given or ("default" if "default" in tenants else next(iter(tenants)))
    raise SetupError(f"Name a tenant with --tenant: {', '.join(tenants)}")


def _hint(error: ValidationError) -> str:
    """For the first unknown name: the setting that was probably meant."""
    unknown = [each["loc"] for each in error.errors() if each["type"] == "extra_forbidden"]
    if not unknown:
        return ""
    *path, name = map(str, unknown[0])
    places = dict(tables())
    own = next((model for table, model in places.items() if _is_at(table, path)), Settings)
    if close := get_close_matches(name.lower(), own.model_fields, n=1, cutoff=0.7):
        if close[0] == "api_key_env":
            return " Put the key in a variable, and name that variable in api_key_env."
        return f" Did you mean {close[0]}?"
    if homes := [table for table, model in places.items() if name in model.model_fields]:
        return f" {name} belongs " + (f"in [{homes[0]}]." if homes[0] else "above every table.")
    return ""


def tables(
    model: type[BaseModel] = Settings, name: str = ""
) -> Iterator[tuple[str, type[BaseModel]]]:
    """Each table of the settings file, such as `routes.<name>`, and its model."""
    yield name, model
    for key, field in model.model_fields.items():
        named = ".<name>" if get_origin(field.annotation) is dict else ""
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                yield from tables(kind, f"{name}.{key}{named}".lstrip("."))


def _is_at(table: str, path: list[str]) -> bool:
    steps = table.split(".")
    return len(steps) == len(path) and all(
        step in ("<name>", given) for step, given in zip(steps, path, strict=True)
    )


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


def _check_variables() -> None:
    """Other CARPOOL_* variables may hold keys, so only a likely slip is refused."""
    meant = {
        spelling: f"CARPOOL_{table}__{field}".upper()
        for table, model in tables()
        if table.isidentifier()
        for field in model.model_fields
        for spelling in (field, f"{table}_{field}")
    }
    for variable in os.environ:
        name, nested, _ = variable.lower().removeprefix("carpool_").partition("__")
        if not variable.upper().startswith("CARPOOL_") or name in Settings.model_fields:
            continue
        if name in meant:
            raise SetupError(f"{variable} is not a setting. Did you mean {meant[name]}?")
        if nested or get_close_matches(name, Settings.model_fields, cutoff=0.85):
            raise SetupError(f"{variable} is not a setting")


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
