from tests.cli.running import home as home
from tests.recovery.conftest import gate as gate
from tests.webhooks.conftest import receiver as receiver
