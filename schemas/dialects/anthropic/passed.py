"""Anthropic's files and batches. Nothing else is passed on with a route's key."""

from __future__ import annotations

from ...bodies.fingerprint import Json
from ...bodies.forms import Part
from ..endpoint import BodyKind
from ..passing import Paging, Passed, Runs
from ..state import ids_at
from ..values import obj, objs


def _batch_requests(fields: Json, parts: list[Part]) -> list[Json]:
    return [obj(request.get("params")) for request in objs(fields.get("requests"))]


def _link_results(batch: Json) -> None:
    """The SDK would take its key to the provider's address. A bare path leads it back here."""
    if batch.get("results_url"):
        batch["results_url"] = f"{_BATCHES}/{batch.get('id')}/results"


_BATCHES = "/v1/messages/batches"
_BY_ID = Paging(after="after_id", before="before_id")
_BY_TOKEN = _BY_ID._replace(token_field="next_page", token_parameter="page")
PASSED = (
    Passed("POST", "/v1/files", body_kind=BodyKind.FORM, makes=ids_at("id", lasting=True)),
    Passed("GET", "/v1/files", lists=_BY_TOKEN),
    Passed("GET DELETE", "/v1/files/{id}"),
    Passed("GET", "/v1/files/{id}/content"),
    Passed(
        "POST",
        _BATCHES,
        runs=Runs.BATCH,
        makes=ids_at("id"),
        requests_in=_batch_requests,
        relink=_link_results,
    ),
    Passed("GET", _BATCHES, lists=_BY_ID, relink=_link_results),
    Passed("GET DELETE", _BATCHES + "/{id}", relink=_link_results),
    Passed("POST", _BATCHES + "/{id}/cancel", relink=_link_results),
    Passed("GET", _BATCHES + "/{id}/results"),
)
