"""The rest of what OpenAI's SDKs call to use a model. Nothing else is sent with a route's key."""

from __future__ import annotations

import codecs

from ...bodies.fingerprint import MAX_VALUES, Json
from ...bodies.forms import Part, read_unambiguous
from ...bodies.lenient import NOT_JSON
from ...bodies.weighing import count_values
from ...errors import Refusal
from ..endpoint import BodyKind
from ..passing import Paging, Passed, Runs
from ..state import ids_at
from ..values import invalid, obj
from .state import made_by_compaction, made_by_response

# Enough for the 50,000 requests that a batch may have.
MAX_BATCH_VALUES = 5 * MAX_VALUES
_FORM, _MODEL = BodyKind.FORM, Runs.MODEL
_PAGES = Paging(after="after", before="before")
_brief = ids_at("id")
_lasting = ids_at("id", lasting=True)
_batch = ids_at("id", "output_file_id", "error_file_id", lasting=True)
_uploaded_file = ids_at("file.id", lasting=True)


def _batch_lines(fields: Json, parts: list[Part]) -> list[Json]:
    """The requests in a file that is uploaded for a batch."""
    if fields.get("purpose") != "batch":
        return []
    files = (part.content for part in parts if part.is_file or "file" in part.name.lower())
    content = b"\n".join(each.removeprefix(codecs.BOM_UTF8) for each in files)
    if count_values(content, MAX_BATCH_VALUES) > MAX_BATCH_VALUES:
        raise Refusal("too_large", f"The batch file has over {MAX_BATCH_VALUES:,} JSON values")
    bodies: list[Json] = []
    for number, line in enumerate(content.splitlines(), 1):
        try:
            if line.strip():
                bodies.append(obj(obj(read_unambiguous(line.decode())).get("body")))
        except (*NOT_JSON, Refusal):
            why = "is not JSON in UTF-8, or repeats a key"
            raise invalid(f"Line {number} of the batch file {why}") from None
    return bodies


def _unseen_batch(fields: Json, parts: list[Part]) -> list[Json]:
    """A file that comes in parts is never read, so its requests may be for any model."""
    return [{}] if fields.get("purpose") == "batch" else []


PASSED = (
    Passed("POST", "/v1/audio/speech", runs=_MODEL),
    Passed("POST", "/v1/audio/transcriptions", runs=_MODEL, body_kind=_FORM),
    Passed("POST", "/v1/audio/translations", runs=_MODEL, body_kind=_FORM),
    Passed("POST", "/v1/images/edits", runs=_MODEL, body_kind=_FORM),
    Passed("POST", "/v1/images/variations", runs=_MODEL, body_kind=_FORM),
    Passed("POST", "/v1/decisions", runs=_MODEL),
    Passed("POST", "/v1/content_provenance_checks", body_kind=_FORM),
    # Stored answers
    Passed("POST", "/v1/responses/compact", runs=_MODEL, makes=made_by_compaction),
    Passed("GET", "/v1/responses/{id}", makes=made_by_response),
    Passed("DELETE", "/v1/responses/{id}"),
    Passed("POST", "/v1/responses/{id}/cancel", makes=made_by_response),
    Passed("GET", "/v1/responses/{id}/input_items"),
    Passed("GET", "/v1/chat/completions", lists=_PAGES),
    Passed("GET POST DELETE", "/v1/chat/completions/{id}"),
    Passed("GET", "/v1/chat/completions/{id}/messages"),
    Passed("POST", "/v1/conversations", makes=_lasting),
    Passed("GET POST DELETE", "/v1/conversations/{id}"),
    Passed("GET POST", "/v1/conversations/{id}/items"),
    Passed("GET DELETE", "/v1/conversations/{id}/items/*"),
    # Files and batches
    Passed("POST", "/v1/files", body_kind=_FORM, makes=_lasting, requests_in=_batch_lines),
    Passed("GET", "/v1/files", lists=_PAGES),
    Passed("GET DELETE", "/v1/files/{id}"),
    Passed("GET", "/v1/files/{id}/content"),
    Passed("POST", "/v1/uploads", makes=_brief, requests_in=_unseen_batch),
    Passed("POST", "/v1/uploads/{id}/parts", body_kind=_FORM),
    Passed("POST", "/v1/uploads/{id}/complete", makes=_uploaded_file),
    Passed("POST", "/v1/uploads/{id}/cancel"),
    Passed("POST", "/v1/batches", runs=Runs.BATCH, makes=_batch),
    Passed("GET", "/v1/batches", lists=_PAGES, makes=_batch),
    Passed("GET", "/v1/batches/{id}", makes=_batch),
    Passed("POST", "/v1/batches/{id}/cancel", makes=_batch),
    # What hosted tools work on
    Passed("POST", "/v1/vector_stores", makes=_lasting),
    Passed("GET", "/v1/vector_stores", lists=_PAGES),
    Passed("GET POST DELETE", "/v1/vector_stores/{id}"),
    Passed("POST", "/v1/vector_stores/{id}/search"),
    Passed("GET POST", "/v1/vector_stores/{id}/files"),
    Passed("GET POST DELETE", "/v1/vector_stores/{id}/files/{id}"),
    Passed("GET", "/v1/vector_stores/{id}/files/{id}/content"),
    Passed("POST", "/v1/vector_stores/{id}/file_batches"),
    Passed("GET", "/v1/vector_stores/{id}/file_batches/*"),
    Passed("POST", "/v1/vector_stores/{id}/file_batches/*/cancel"),
    Passed("GET", "/v1/vector_stores/{id}/file_batches/*/files"),
    Passed("POST", "/v1/containers", makes=_brief),
    Passed("GET", "/v1/containers", lists=_PAGES),
    Passed("GET DELETE", "/v1/containers/{id}"),
    Passed("GET POST", "/v1/containers/{id}/files", body_kind=_FORM),
    Passed("GET DELETE", "/v1/containers/{id}/files/*"),
    Passed("GET", "/v1/containers/{id}/files/*/content"),
    # Videos
    Passed("POST", "/v1/videos", runs=_MODEL, body_kind=_FORM, makes=_lasting),
    Passed("POST", "/v1/videos/edits", runs=_MODEL, body_kind=_FORM, makes=_lasting),
    Passed("POST", "/v1/videos/extensions", runs=_MODEL, body_kind=_FORM, makes=_lasting),
    Passed("POST", "/v1/videos/characters", body_kind=_FORM, makes=_lasting),
    Passed("GET", "/v1/videos/characters/{id}"),
    Passed("GET", "/v1/videos", lists=_PAGES),
    Passed("GET DELETE", "/v1/videos/{id}"),
    Passed("GET", "/v1/videos/{id}/content"),
    Passed("POST", "/v1/videos/{id}/remix", runs=_MODEL, makes=_lasting),
)
