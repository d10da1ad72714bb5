import json

import pytest
import tomli_w

from carpool.workflows.admin.checks import examine
from tests.rigs.commands import free_port, run
from tests.rigs.commands import home as home

pytestmark = pytest.mark.usefixtures("home")


async def findings(home, port=0, **values):
    (home / "carpool.toml").write_text(tomli_w.dumps(values))
    found = await examine(host="127.0.0.1", port=port, data_dir=home / "data")
    return {each.check: f"{each.status}: {each.message}" for each in found}


async def test_a_running_carpool_passes_and_no_call_is_made(carpool, provider, home):
    cluster = await carpool()
    port = int(cluster.url.rpartition(":")[2])

    ran = await run("doctor", "--json", "--config", cluster.config, "--port", port)

    report = json.loads(ran.out)
    assert (ran.code, ran.err, report["ok"]) == (0, "", True), ran.out
    assert {each["status"] for each in report["checks"]} == {"ok"}
    assert {"kafka", "topics", "workers", "route main"} < {c["check"] for c in report["checks"]}
    assert provider.stats.calls == 0

    changed = await findings(home, **cluster.values | {"sharing": {"window_ms": 5}})
    assert "warn: They run with other settings" in changed["workers"]
    kafka = cluster.values["kafka"] | {"partitions": 5}
    repartitioned = await findings(home, **cluster.values | {"kafka": kafka})
    assert "Set kafka.partitions" in repartitioned["topics"]


async def test_every_fault_is_reported_at_once_with_its_fix(home, provider, monkeypatch):
    provider.api_key = "right"
    monkeypatch.setenv("WRONG", "sk-wrong-key")
    monkeypatch.setenv("RIGHT", "right")
    (home / "data").write_text("a file")
    base_url, dead = f"{provider.url}/v1", f"127.0.0.1:{free_port()}"
    hook = {"scheme": "github", "secret_env": "RIGHT", "tenant": "acme", "body": {"model": "m"}}

    found = await findings(
        home,
        port=provider.port,
        kafka={"bootstrap_servers": dead},
        tenants={"acme": {"api_key_env": "ACME_KEY"}},
        routes={
            "good": {"base_url": base_url, "api_key_env": "RIGHT"},
            "gemini": {"kind": "gemini", "base_url": provider.url, "api_key_env": "WRONG"},
            "unset": {"base_url": base_url, "api_key_env": "UNSET"},
            "wrong": {"base_url": base_url, "api_key_env": "WRONG"},
            "keyless": {"base_url": base_url},
            "down": {"base_url": f"http://{dead}/v1"},
        },
        webhooks={
            "good": hook,
            "unset": hook | {"secret_env": "HOOK_SECRET"},
            "template": hook | {"entity": "{{ payload.id"},
        },
    )

    failures = {
        "settings": "points at Carpool itself",
        "data folder": "--data-dir",
        "port": "--port",
        "keys": "ACME_KEY",
        "route gemini": "Check WRONG",
        "route unset": "UNSET, which is not set",
        "route wrong": "Check WRONG",
        "route keyless": "api_key_env",
        "route down": "fix base_url",
        "webhook unset": "HOOK_SECRET",
        "webhook template": "entity",
        "kafka": "check [kafka]",
    }
    assert {name for name, said in found.items() if said.startswith("fail")} == set(failures)
    assert all(fix in found[name] for name, fix in failures.items()), found
    assert "sk-wrong-key" not in str(found)


async def test_a_base_url_without_its_version_is_doubted(home, provider):
    found = await findings(home, routes={"main": {"base_url": provider.url}})
    assert found["route main"].startswith("warn")
    assert "ends in /v1" in found["route main"]
    assert "embedded broker" in found["kafka"]
    assert not (home / "data").exists()


@pytest.mark.parametrize(("creates", "status"), [(True, "warn"), (False, "fail")])
async def test_missing_topics_are_a_fault_only_if_no_worker_may_make_them(
    home, kafka, creates, status
):
    own = {"bootstrap_servers": kafka, "topic_prefix": "never-made", "create_topics": creates}
    found = await findings(home, kafka=own)
    assert found["topics"].startswith(status)
    assert "do not exist" in found["topics"]


async def test_a_failed_check_sets_the_exit_status():
    ran = await run("doctor", "--port", 0)
    assert (ran.code, ran.err) == (1, "")
    assert "fail  settings" in ran.out
    assert "--upstream URL" in ran.out
