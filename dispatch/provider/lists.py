"""A tenant's own part of a list of all that an account has.

SDKs stop at an empty page, or fail on one, so pages are read until one has something to show.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Collection
from urllib.parse import parse_qsl, urlencode

from ...schemas.bodies.fingerprint import Json
from ...schemas.dialects.passing import Paging
from ...schemas.dialects.values import objs, text_of

MAX_PAGES = 100
_LARGE_PAGE = "100"  # The most that every list allows.

Fetch = Callable[[str], Awaitable[Json]]  # Takes a query.
Owned = Callable[[Collection[str]], Awaitable[set[str]]]


class TooManyPages(Exception):
    pass


class OwnList:
    def __init__(self, paging: Paging, *, query: str, fetch: Fetch, owned: Owned) -> None:
        self._paging, self._fetch, self._owned = paging, fetch, owned
        self._query = parse_qsl(query, keep_blank_values=True)

    async def page(self, first: Json) -> Json:
        """What to show in place of the provider's page. Raises TooManyPages."""
        paging = self._paging
        # Anthropic's files are listed either way, depending on the caller's version.
        has_token = not paging.after or (paging.token_field and paging.token_field in first)
        return await (self._by_token(first) if has_token else self._by_id(first))

    async def _by_id(self, page: Json) -> Json:
        paging, size = self._paging, len(self._items(page))
        backwards = any(name == paging.before and value for name, value in self._query)
        for _ in range(MAX_PAGES):
            items, own = self._items(page), await self._own(page)
            has_more = bool(items) and page.get("has_more") is not False
            if own or not has_more:
                shown = own[-size:] if backwards else own[:size]
                ids = [each[paging.id] for each in shown] or [None]
                return {
                    **({"object": page["object"]} if "object" in page else {}),
                    paging.items: shown,
                    "first_id": ids[0],
                    "last_id": ids[-1],
                    "has_more": has_more or len(shown) < len(own),
                }
            cursor, edge = (paging.before, items[0]) if backwards else (paging.after, items[-1])
            larger = {paging.size: _LARGE_PAGE} if size < int(_LARGE_PAGE) else {}
            page = await self._next({cursor: text_of(edge.get(paging.id)), **larger})
        raise TooManyPages

    async def _by_token(self, page: Json) -> Json:
        """The token that it gives leads straight to the next page with something to show."""
        paging, shown, token = self._paging, list[Json](), ""
        for _ in range(MAX_PAGES):
            own = await self._own(page)
            if shown and own:
                break
            shown, token = shown or own, text_of(page.get(paging.token_field))
            if not token:
                break
            page = await self._next({paging.token_parameter: token})
        return {paging.items: shown} | ({paging.token_field: token} if token else {})

    def _items(self, page: Json) -> list[Json]:
        return objs(page.get(self._paging.items))

    async def _own(self, page: Json) -> list[Json]:
        items = [(text_of(item.get(self._paging.id)), item) for item in self._items(page)]
        owned = await self._owned({id for id, _ in items})
        return [item for id, item in items if id in owned]

    async def _next(self, changes: dict[str, str]) -> Json:
        kept = [(name, value) for name, value in self._query if name not in changes]
        return await self._fetch(urlencode([*kept, *changes.items()]))
