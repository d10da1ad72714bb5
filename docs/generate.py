"""Writes the references that come from the code: `python -m docs.generate`."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec
from pydantic import BaseModel

from carpool.schemas.errors import CODES
from carpool.schemas.events.public import Error, Reply, Request, Source
from carpool.schemas.metrics import METRICS
from carpool.schemas.settings.models import Settings
from carpool.schemas.settings.policy import Sharing
from carpool.schemas.stored.audit import AuditRecord, DeadLetter
from carpool.workflows.running.misspellings import tables

Schema = dict[str, Any]

DOCS = Path(__file__).parent
_NOTICE = "<!-- Generated from the code by `make docs`. Do not edit. -->"
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤"}

_SETTINGS = """\
# Settings

Settings come from flags, then `CARPOOL_*` variables, then `carpool.toml` (or the file that
`--config` names); the first that has a value wins. `carpool init` writes a file, and
`carpool doctor` checks it. An unknown or invalid setting stops start-up with its name. Editors can
use the [JSON Schema](schemas/settings.json).

A variable is a setting's path with two underscores between its steps, such as
`CARPOOL_SHARING__WINDOW_MS=250`. Lists are written as JSON. No setting holds a secret: those that
end in `_env` name the variable that does.

With no route set, `OPENAI_API_KEY` makes one to OpenAI, `GEMINI_API_KEY` or `GOOGLE_API_KEY` one to
Gemini, and `ANTHROPIC_API_KEY` one to Anthropic. `--upstream URL` replaces all routes with one. Its
key is `CARPOOL_UPSTREAM_KEY`. Without that, the address of one of those three gets its own key, and
any other gets none.

| Other variable | Meaning |
|---|---|
| `CARPOOL_CONFIG`, `CARPOOL_DATA_DIR`, `CARPOOL_HOST`, `CARPOOL_PORT` | As the flag of that name. |
| `CARPOOL_LOG` | `debug`, `info`, `warning` or `error`. Only `debug` lets libraries log. |
| `CARPOOL_CACHE_DIR` | Where Kafka's jars are kept. |
| `CARPOOL_MAVEN_URL` | A mirror of Maven Central to fetch them from. |"""

_METRICS = """\
# Metrics

Each worker and gateway serves these at `/metrics`, with the standard `process_*` metrics.
[Monitoring](monitoring.md) says how things are counted, and what to alert on."""

_EVENTS = """\
# Events

Events are JSON in UTF-8. [Using Kafka directly](kafka.md) shows how to send and read them, and
[Audit](audit.md) explains the last two.

| Topic | JSON Schema |
|---|---|
| `<prefix>.requests` | [request.json](schemas/request.json) |
| `<prefix>.replies.<tenant>` | [reply.json](schemas/reply.json) |
| `<prefix>.audit` | [audit-record.json](schemas/audit-record.json) |
| `<prefix>.dead-letters` | [dead-letter.json](schemas/dead-letter.json) |"""


def pages() -> dict[Path, str]:
    schemas = {
        "settings": Settings.model_json_schema(),
        "request": Request.model_json_schema(),
        "reply": Reply.model_json_schema(),
        "audit-record": msgspec.json.schema(AuditRecord),
        "dead-letter": msgspec.json.schema(DeadLetter),
    }
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    texts = {"settings": _settings(), "metrics": _metrics(), "events": _events()}
    return {
        DOCS / f"{name}.md": "\n\n".join([_NOTICE, *parts]) + "\n" for name, parts in texts.items()
    } | {
        DOCS / "schemas" / f"{name}.json": json.dumps(dialect | schema, indent=2) + "\n"
        for name, schema in schemas.items()
    }


def _settings() -> list[str]:
    sections = (_section(f"`[{name}]`" if name else "Top level", model) for name, model in tables())
    return [_SETTINGS, *sections]


def _metrics() -> list[str]:
    rows = (
        (f"`{name}`", each.kind, ", ".join(each.labels), each.part, each.help)
        for name, each in METRICS.items()
    )
    return [_METRICS, _table(("Metric", "Type", "Labels", "From", "Meaning"), rows)]


def _events() -> list[str]:
    codes = (
        (f"`{c}`", str(status), "yes" if again else "no") for c, (status, again) in CODES.items()
    )
    return [
        _EVENTS,
        *(_section(model.__name__, model) for model in (Request, Reply, Source)),
        f"## Error\n\nIt has {', '.join(f'`{name}`' for name in Error.model_fields)}. A "
        "`provider_error` keeps the provider's own status, and is retryable if that is.",
        _table(("Code", "HTTP status", "Retryable"), codes),
    ]


def _section(title: str, model: type[BaseModel]) -> str:
    schema = model.model_json_schema()
    rows = [
        (f"`{name}`", _type(field), _default(model, name), _meaning(name, field))
        for name, field in schema["properties"].items()
    ]
    table = _table(("Name", "Type", "Default", "Meaning"), rows)
    return "\n\n".join(filter(None, (f"## {title}", model.__doc__, table)))


def _meaning(name: str, field: Schema) -> str:
    overrides = "Overrides [`[sharing]`](#sharing)." if name in Sharing.model_fields else ""
    return field.get("description", overrides)


def _default(model: type[BaseModel], name: str) -> str:
    field = model.model_fields[name]
    if field.is_required():
        return "required"
    if field.default in (None, {}) or isinstance(field.default, BaseModel):
        return ""
    return f"`{json.dumps(field.default)}`"


def _type(field: Schema) -> str:
    if choices := field.get("anyOf"):
        return " or ".join(dict.fromkeys(_type(c) for c in choices if c.get("type") != "null"))
    if values := field.get("enum") or ([field["const"]] if "const" in field else []):
        return ", ".join(f"`{value}`" for value in values)
    if "items" in field:
        return f"array of {_type(field['items'])}"
    kind = "object" if "$ref" in field else field.get("format") or field.get("type", "any")
    return " ".join([kind, *(f"{sign} {field[k]:g}" for k, sign in _BOUNDS.items() if k in field)])


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [" | ".join(cell.replace("|", r"\|") for cell in row) for row in (head, *rows)]
    lines = [f"| {line} |" for line in lines]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]])


if __name__ == "__main__":
    for path, text in pages().items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, encoding="utf-8")
