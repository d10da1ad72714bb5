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

from ...schemas.dialects.base import obj
from ...schemas.errors import describe
from ...schemas.settings.environment import SetupError, secret
from ...schemas.settings.models import Settings

DEFAULT_FILE = Path("carpool.toml")
NO_PROVIDER = (
    "No provider is set. Pass --upstream URL, set OPENAI_API_KEY or GEMINI_API_KEY, or add a route "
    "to carpool.toml. `carpool demo` needs none."
)
UPSTREAM_KEY = "CARPOOL_UPSTREAM_KEY"
_OPENAI = "api.openai.com"
_GOOGLE = "generativelanguage.googleapis.com"
_OPENAI_KEYS = ("OPENAI_API_KEY",)
_GEMINI_KEYS = ("GEMINI_API_KEY", "GOOGLE_API_KEY")
_LOOPBACKS = ("localhost", "127.0.0.1", "::1", "0.0.0.0")
OPENAI_ROUTE: dict[str, Any] = {
    "openai": {"base_url": f"https://{_OPENAI}/v1", "api_key_env": _OPENAI_KEYS[0]}
}


def load_settings(
    config: Path | None, upstream: str | None = None, workload: str | None = None
) -> Settings:
    _check_variables()
    try:
        values = _merged(_read(config), EnvSettingsSource(Settings)())
    except SettingsError as error:
        raise SetupError(f"A CARPOOL_* variable cannot be read: {error}") from None
    if upstream or not values.get("routes"):
        values["routes"] = upstream_route(upstream) if upstream else routes_from_keys()
    if workload:
        values["workload"] = workload
    return validated(values)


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
    try:
        parts = urlsplit(url)
    except ValueError:
        parts = None
    if not parts or parts.scheme not in ("http", "https") or not parts.hostname:
        raise SetupError("--upstream must be an address such as http://127.0.0.1:11434/v1")
    google, bare = parts.hostname == _GOOGLE, not parts.path.strip("/")
    # One company's key must not go to another, or to a local program, because its variable is set.
    usual = _OPENAI_KEYS if parts.hostname == _OPENAI else ()
    key = _first_set((UPSTREAM_KEY, *(_GEMINI_KEYS if google else usual)))
    if google and not parts.path.rstrip("/").endswith("/openai"):
        return {"main": {"kind": "gemini", "base_url": f"https://{_GOOGLE}", "api_key_env": key}}
    return {"main": {"base_url": f"{url.rstrip('/')}/v1" if bare else url, "api_key_env": key}}


def routes_from_keys() -> dict[str, Any]:
    # OPENAI_BASE_URL is not read: in a user's shell it is likely to name Carpool itself.
    routes = dict(OPENAI_ROUTE) if _first_set(_OPENAI_KEYS) else {}
    if key := _first_set(_GEMINI_KEYS):
        routes["gemini"] = {"kind": "gemini", "base_url": f"https://{_GOOGLE}", "api_key_env": key}
    return routes


def need_routes(settings: Settings) -> None:
    """What a worker would find only after the wait for a broker."""
    if not settings.routes:
        raise SetupError(NO_PROVIDER)
    for name, route in settings.routes.items():
        if route.api_key_env:
            secret(route.api_key_env, f"routes.{name}.api_key_env")


def check_not_itself(settings: Settings, host: str, port: int) -> None:
    """The loop that can be seen without a call. A gateway finds the others by their Via header."""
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
