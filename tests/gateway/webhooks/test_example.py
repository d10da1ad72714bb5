"""The example, run as its README says, and the settings on the manual's page."""

import asyncio
import re
import socket
import sys
import tomllib
from pathlib import Path

from carpool.gateway.webhooks.hook import Hook
from carpool.schemas.settings.models import Settings
from carpool.workflows.simulator import answer_for
from tests.rigs.webhooks import SECRET, hook, outcomes

ROOT = Path(__file__).parents[3]
EXAMPLE = ROOT / "examples/webhooks"


async def test_the_example_summarises_the_last_edit_once(carpool, provider, monkeypatch):
    for name, value in re.findall(r"export (\w+)=(\S+)", (EXAMPLE / "README.md").read_text()):
        monkeypatch.setenv(name, value)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    settings = (EXAMPLE / "carpool.toml").read_text().replace("9100", port)
    cluster = await carpool(**tomllib.loads(settings))

    command = sys.executable, EXAMPLE / "tickets.py", "--gateway", cluster.url, "--port", port
    script = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    try:
        out = (await asyncio.wait_for(script.communicate(), 60))[0].decode()
    finally:
        if script.returncode is None:
            script.kill()

    (call,) = provider.calls
    assert call.prompt.startswith("Checkout fails (edit 5)\n\nPaying by card")
    assert out.count(": 202\n") == 6
    assert out.endswith(f"Summary of ticket 42: {answer_for(call.prompt)}\n")
    await outcomes(cluster, "tickets", 6)
    audit = await cluster.cli("audit", "--caller", "webhook:tickets")
    assert (audit.code, "superseded" in audit.out, "duplicate" in audit.out) == (0, True, True)


def test_the_manuals_settings_are_accepted(monkeypatch):
    blocks = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/webhooks.md").read_text(), re.S)
    assert len(blocks) == 4
    for block in blocks:
        for variable in re.findall(r'"(\w+_SECRET\w*)"', block):
            monkeypatch.setenv(variable, SECRET)
        ((name, own),) = tomllib.loads(block)["webhooks"].items()
        assert Hook(name, Settings(webhooks={name: hook(**own)}).webhooks[name]).name == name
