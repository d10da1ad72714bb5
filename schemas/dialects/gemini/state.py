"""Where Gemini's requests name what is stored in an account."""

from __future__ import annotations

import re
from collections.abc import Iterator
from urllib.parse import unquote

from ...bodies.fingerprint import Json
from ..state import Reference, fields_in, host_of, miscased, referring
from ..values import obj, objs, text_of
from .fields import field, spellings

_ID_FIELDS = spellings(
    *("cachedContent", "fileSearchStoreNames", "fileName", "previousInteractionId"),
    *("interactionId", "environmentId", "uploadId", "credential", "credentialId"),
)
_URI_FIELDS = spellings("fileUri", "uri", "documentUri", "gcsUri")
# Google reads these as the account, and Carpool sees none of them made.
_ACCOUNT_FIELDS = spellings("ragStoreConfig", "vertexAiSearchConfig", "retrieval", "sources")
_FILE_SEARCH = spellings("fileSearch")
_CALLERS_DATA = spellings(
    *("args", "arguments", "response", "labels", "metadata", "userMetadata", "customMetadata"),
    *("parameters", "parametersJsonSchema", "responseSchema", "responseJsonSchema"),
    *("responseFormat", "annotations"),
)
_is_miscased = miscased({*_ID_FIELDS, *_URI_FIELDS, *_ACCOUNT_FIELDS, *_FILE_SEARCH})
_FILE_ADDRESS = re.compile(
    r"https?://[\w.:-]+(?:/download)?/v1\w*/(files/[\w-]+)(?::download(?:\?alt=media)?)?", re.ASCII
)
_FILES_PATH = re.compile(r"/v1\w*/+files/", re.IGNORECASE)
_SERVICE = "generativelanguage"
_MAX_ADDRESS_CHARS = 4096


def google_file(address: str) -> str:
    """The name of the stored file that an address leads to. Empty if it leads to none.

    One that may, but has an unusual form, is its own name, which nobody owns.
    """
    if address.startswith("data:"):
        return ""
    address = address[:_MAX_ADDRESS_CHARS]
    if usual := _FILE_ADDRESS.fullmatch(address):
        return usual[1]
    plain = unquote(address).lower()
    is_googles = _SERVICE in plain or _FILES_PATH.search(plain)
    return address if is_googles or plain.startswith(("files/", "gs:")) else ""


def is_elsewhere(address: str) -> bool:
    """Whether an address plainly leads to some other host than Gemini's."""
    host = host_of(address)
    return bool(host) and _SERVICE not in host


def references(body: Json) -> Iterator[Reference]:
    for name, value in fields_in(body, opaque=_CALLERS_DATA):
        if name in _ID_FIELDS:
            yield from referring(name, value)
        elif name in _URI_FIELDS:
            for each in referring(name, value):
                stored = google_file(each.id)
                if stored or not (host_of(each.id) or each.id.startswith("data:")):
                    yield Reference(field=name, id=stored or each.id)
        elif (name in _ACCOUNT_FIELDS and value) or _is_miscased(name):
            yield Reference(field=name)
        elif name in _FILE_SEARCH and value is not None:
            if not field(obj(value), "fileSearchStoreNames"):
                yield Reference(field=name)
        elif name == "environment" and text_of(value) and not _is_kind_of_environment(value):
            yield from referring(name, value)
    for file in objs(body.get("file")):
        # A name that a caller chooses may have been another tenant's, or become so.
        if file.get("name"):
            yield Reference(field="a file's chosen name")


def _is_kind_of_environment(value: object) -> bool:
    """A new sandbox, or what a computer-use tool drives. Other text names an existing sandbox."""
    return text_of(value).lower().removeprefix("environment_") in (
        *("remote", "browser", "mobile", "desktop", "unspecified"),
    )
