"""Several Carpools on one machine."""

import asyncio
import sys

import pytest

from tests.chaos.brokers import free_ports
from tests.rigs.commands import running

# The command, with another port as Kafka's usual one.
_COMMAND = """
import carpool.cli.options
carpool.cli.options.KAFKA_PORT = {port}
from carpool.cli.main import main
main()
"""


@pytest.mark.long
async def test_two_that_start_at_once_do_not_fight_over_kafkas_port(home, provider):
    (home / "carpool.toml").write_text(f'[routes.main]\nbase_url = "{provider.url}/v1"')
    usual, first, second = free_ports(3, among=range(31_000, 32_000))
    command = sys.executable, "-c", _COMMAND.format(port=usual)
    async with (
        running("up", "--port", first, "--data-dir", "one", command=command) as one,
        running("up", "--port", second, "--data-dir", "two", command=command) as two,
    ):
        found = await asyncio.gather(*(each.says(r"Kafka +\S+:(\d+)") for each in (one, two)))

    ports = {int(each[1]) for each in found}
    assert len(ports) == 2
    assert usual in ports
