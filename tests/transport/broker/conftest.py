from tests.rigs.commands import home as home
from tests.streams.runtime.conftest import gate as gate
from tests.gateway.webhooks.conftest import receiver as receiver
