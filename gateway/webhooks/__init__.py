from aiohttp import web

from ...client.caller import Caller
from ...schemas.settings import Settings
from ..calls import Incoming


class Webhooks:
    def __init__(self, settings: Settings, caller: Caller) -> None: ...

    async def receive(self, incoming: Incoming, name: str) -> web.Response:
        raise NotImplementedError
