"""A program's values as JSON, or an error that names the one that JSON cannot hold."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any, cast

import msgspec

from ..schemas.errors import Refusal


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(cast(Mapping[Any, Any], value))
    if hasattr(value, "tolist"):  # An array or a number from numpy, pandas or torch.
        return value.tolist()
    raise TypeError(f"it holds a value of type {type(value).__name__}")


_encode = msgspec.json.Encoder(enc_hook=_plain).encode


def as_json(value: Mapping[str, Any], *, name: str) -> bytes:
    """Raises Refusal."""
    try:
        text = _encode(value)
        # The encoder writes NaN and infinity as null, which would change the request.
        if b"null" in text:
            for path in _not_finite(msgspec.to_builtins(value, enc_hook=_plain), name):
                raise ValueError(f"{path} is NaN or infinite")
    except (TypeError, ValueError, RecursionError) as error:
        raise Refusal("invalid_request", f"The {name} cannot be sent as JSON: {error}") from None
    return text


def _not_finite(value: object, path: str) -> Iterator[str]:
    if isinstance(value, float) and not math.isfinite(value):
        yield path
    elif isinstance(value, dict):
        for key, item in cast(dict[object, object], value).items():
            yield from _not_finite(item, f"{path}.{key}")
    elif isinstance(value, list | tuple):
        for index, item in enumerate(cast(list[object], value)):
            yield from _not_finite(item, f"{path}[{index}]")
