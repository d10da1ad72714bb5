"""The flags with which `audit` and `replay` choose requests."""

from __future__ import annotations

from typing import Annotated

from typer import Option

Since = Annotated[
    str | None, Option(metavar="TIME", help="An age such as 15m or 7d, or an ISO time.")
]
Until = Annotated[str | None, Option(metavar="TIME", help="Like --since.")]
Tenant = Annotated[str | None, Option(help="Only this tenant's requests.")]
Caller = Annotated[str | None, Option(help="A caller's id. A * at the end stands for any text.")]
Id = Annotated[str | None, Option("--id", help="A request's id, which over HTTP is x-request-id.")]
Fingerprint = Annotated[str | None, Option(help="A fingerprint, or its start.")]
Outcome = Annotated[str | None, Option(help="Such as cached, or error,expired,shed.")]
Offsets = Annotated[
    str | None,
    Option(metavar="P:FIRST-LAST", help="Only these offsets of one partition of `requests`."),
]
