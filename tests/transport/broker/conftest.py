from tests.gateway.webhooks.conftest import receiver as receiver
from tests.rigs.commands import home as home
from tests.streams.runtime.conftest import gate as gate
