from aiohttp import web

from ...client.caller import Caller
from ...schemas.settings import Settings
from ..access import Access


class Dashboard:
    def __init__(self, settings: Settings, caller: Caller, access: Access) -> None: ...

    async def close(self) -> None: ...

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        raise NotImplementedError
