"""Loading the settings: flags first, then `CARPOOL_*` variables, then the file."""

from __future__ import annotations

import os
import tomllib
from difflib import get_close_matches
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from platformdirs import user_data_path
from pydantic import ValidationError
from pydantic_settings import EnvSettingsSource, SettingsError

from ..schemas.dialects.base import obj
from ..schemas.environment import SetupError
from ..schemas.errors import describe
from ..schemas.settings import Settings

DEFAULT_FILE = Path("carpool.toml")
_GOOGLE = "generativelanguage.googleapis.com"
_OPENAI_KEYS = ("OPENAI_API_KEY",)
_GEMINI_KEYS = ("GEMINI_API_KEY", "GOOGLE_API_KEY")


def load_settings(
    config: Path | None, upstream: str | None = None, workload: str | None = None
) -> Settings:
    _check_variables()
    try:
        values = _merged(_read(config), EnvSettingsSource(Settings)())
    except SettingsError as error:
        raise SetupError(f"A CARPOOL_* variable cannot be read: {error}") from None
    if upstream or not values.get("routes"):
        values["routes"] = _upstream_route(upstream) if upstream else _routes_from_keys()
    if workload:
        values["workload"] = workload
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        raise SetupError(f"Invalid settings. {describe(error)}") from None


def data_folder(given: Path | None) -> Path:
    return given or user_data_path("carpool")


def choose_tenant(settings: Settings, given: str | None) -> str:
    tenants = settings.all_tenants
    if given or "default" in tenants or len(tenants) == 1:
        return given or ("default" if "default" in tenants else next(iter(tenants)))
    raise SetupError(f"Name a tenant with --tenant: {', '.join(tenants)}")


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


def _merged(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    return base | {
        name: _merged(obj(base.get(name)), obj(value)) if obj(value) else value
        for name, value in over.items()
    }


def _check_variables() -> None:
    """Other CARPOOL_* variables may hold keys, so only a likely slip is refused."""
    for variable in os.environ:
        name, nested, _ = variable.lower().removeprefix("carpool_").partition("__")
        if not variable.upper().startswith("CARPOOL_") or name in Settings.model_fields:
            continue
        section, _, rest = name.partition("_")
        table = Settings.model_fields.get(section)
        if table and rest in getattr(table.annotation, "model_fields", ()):
            raise SetupError(
                f"{variable} is not a setting. Put two underscores after {section.upper()}."
            )
        if nested or get_close_matches(name, Settings.model_fields, cutoff=0.85):
            raise SetupError(f"{variable} is not a setting")


def _first_set(variables: tuple[str, ...]) -> str | None:
    return next((name for name in variables if os.environ.get(name)), None)


def _upstream_route(url: str) -> dict[str, Any]:
    try:
        parts = urlsplit(url)
    except ValueError:
        raise SetupError("--upstream must be an http:// or https:// address") from None
    google, bare = parts.hostname == _GOOGLE, not parts.path.strip("/")
    key = _first_set(_GEMINI_KEYS if google else _OPENAI_KEYS)
    if google and not parts.path.rstrip("/").endswith("/openai"):
        return {"main": {"kind": "gemini", "base_url": f"https://{_GOOGLE}", "api_key_env": key}}
    return {"main": {"base_url": f"{url.rstrip('/')}/v1" if bare else url, "api_key_env": key}}


def _routes_from_keys() -> dict[str, Any]:
    # OPENAI_BASE_URL is not read: in a user's shell it is likely to name Carpool itself.
    routes: dict[str, Any] = {}
    if key := _first_set(_OPENAI_KEYS):
        routes["openai"] = {"base_url": "https://api.openai.com/v1", "api_key_env": key}
    if key := _first_set(_GEMINI_KEYS):
        routes["gemini"] = {"kind": "gemini", "base_url": f"https://{_GOOGLE}", "api_key_env": key}
    return routes
