"""`carpool up` as a process: its mistakes, its screen, Ctrl-C and a restart."""

import json
import socket

import aiohttp
import pytest
from aiokafka.errors import KafkaError

from carpool.schemas.settings.environment import SetupError
from carpool.schemas.settings.models import Settings
from carpool.workflows.running import parts
from carpool.workflows.simulator import answer_for
from tests.rigs.cluster import CHAT, chat, said
from tests.rigs.commands import free_port, run, running
from tests.rigs.commands import home as home

pytestmark = pytest.mark.usefixtures("home")
ROUTE = '[routes.main]\nbase_url = "http://127.0.0.1:{port}/v1"\n'


async def ask(up):
    base_url = (await up.says(r"Base URL +(\S+)/v1"))[1]
    async with aiohttp.ClientSession() as http:
        response = await http.post(base_url + CHAT, json=chat("Hello"))
        return response.headers.get("x-carpool-served"), await response.json()


async def test_ctrl_c_leaves_no_process_and_a_restart_has_the_answers(provider):
    served = []
    for _ in range(2):
        async with running("up", "--upstream", provider.url, "--port", 0, "--workload", "ci") as up:
            how, body = await ask(up)
            ran = await up.interrupt()
        served.append(how)

        assert (ran.code, said(body)) == (0, answer_for("Hello"))
        labels = [line.split()[0] for line in ran.out.splitlines()]
        assert labels == ["Carpool", "Base", "Dashboard", "Kafka", "Login", "Route"]
        # Only Carpool's own log, which is JSON when it does not go to a terminal.
        assert {json.loads(line)["level"] for line in ran.err.splitlines()} <= {"info"}
    assert (served, provider.stats.calls) == (["called", "cached"], 1)


async def test_ctrl_c_while_kafka_starts_leaves_no_process(provider):
    async with running("up", "--upstream", provider.url, "--port", 0) as up:
        await up.has_java()
        assert await up.interrupt() == (0, "", "")


@pytest.mark.parametrize(
    ("flags", "settings", "env", "why"),
    [
        ("", "", {}, "No provider is set"),
        ("", ROUTE + 'api_key_env = "MY_KEY"', {}, "MY_KEY, which is not set"),
        ("", ROUTE + 'api_key_env = "MY_KEY"', {"MY_KEY": "sk-\n1"}, "line break"),
        ("--upstream localhost:{port}", "", {}, "--upstream must be an address"),
        ("--upstream http://localhost:{port} --port {port}", "", {}, "points at Carpool itself"),
        ("--port {taken}", ROUTE, {}, "Choose another --port"),
        ("", ROUTE + "rmp = 5", {}, "routes.main.rmp"),
        ("", ROUTE, {"CARPOOL_SHARING_WINDOW_MS": "5"}, "CARPOOL_SHARING__WINDOW_MS"),
        ("--config missing.toml", "", {}, "Cannot read missing.toml"),
        ("--data-dir carpool.toml", ROUTE, {}, "carpool.toml"),
        ("", ROUTE + '[kafka]\nbootstrap_servers = "127.0.0.1:{port}"', {}, "Cannot reach Kafka"),
        ("", ROUTE + '[kafka]\nbootstrap_servers = "http://127.0.0.1:{port}/"', {}, "bootstrap_"),
    ],
)
async def test_a_mistake_ends_in_one_line_that_names_it(home, flags, settings, env, why):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        ports = {"port": free_port(), "taken": listener.getsockname()[1]}
        (home / "carpool.toml").write_text(settings.format(**ports))
        ran = await run("up", "--port", 0, *flags.format(**ports).split(), env=env)

    assert (ran.code, ran.out) == (1, "")
    (line,) = ran.err.splitlines()
    assert line.startswith("carpool: ")
    assert why in line
    assert not (home / "data" / "kafka").exists(), "It was found only after a broker had started"


async def test_a_kafka_failure_during_a_command_is_a_plain_error(tmp_path):
    settings = Settings.model_validate({"kafka": {"bootstrap_servers": "127.0.0.1:1"}})
    with pytest.raises(SetupError, match="stopped answering"):
        async with parts.kafka(settings, tmp_path):
            raise KafkaError("no metadata")
