"""The files in deploy/, in a real Prometheus that scrapes a real Carpool."""

import asyncio
import json
import re
import shutil
import subprocess
import tomllib
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from carpool.workflows.simulator import error_for
from tests.gateway.monitoring.traffic import PRICES, MixedRun, event, scrape
from tests.rigs.cluster import CHAT, chat, eventually

DEPLOY = Path(__file__).parents[3] / "deploy"
ADMIN_KEY = "what Compose gives it"
pytestmark = [
    pytest.mark.real,
    pytest.mark.skipif(not shutil.which("promtool"), reason="needs prometheus and promtool"),
]


def promtool(*args, **options):
    ran = subprocess.run(["promtool", *args], capture_output=True, text=True, **options)
    assert ran.returncode == 0, ran.stdout + ran.stderr


class Prometheus:
    def __init__(self, http, url):
        self._http, self._url = http, url

    async def api(self, path, **params):
        async with self._http.get(f"{self._url}/api/v1/{path}", params=params) as response:
            if response.status == 503:  # Still starting.
                return None
            body = await response.json()
        assert body["status"] == "success", (params, body)
        return body["data"]

    async def values(self, query):
        data = await self.api("query", query=query)
        return [float(each["value"][1]) for each in data["result"]] if data else []

    async def until(self, query):
        return await eventually(lambda: self.values(query))

    async def alerts(self):
        found = (await self.api("alerts"))["alerts"]
        return {each["labels"]["alertname"]: each["annotations"]["summary"] for each in found}

    async def alerting(self, *names):
        async def raised():
            return set(names) <= set(found := await self.alerts()) and found

        return await eventually(raised)


@asynccontextmanager
async def prometheus(cluster):
    """With deploy/prometheus.yml, but faster, and with addresses in place of Compose's names."""
    folder, config = cluster.folder, (DEPLOY / "prometheus.yml").read_text().replace("10s", "250ms")
    for name, parts in (("worker", cluster.workers), ("gateway", cluster.gateways)):
        targets = json.dumps([part.url.removeprefix("http://") for part in parts])
        lookup = rf"dns_sd_configs:\s+- {{names: \[{name}\].*"
        config, changes = re.subn(lookup, f"static_configs: [{{targets: {targets}}}]", config)
        assert changes == 1
    (folder / "prometheus.yml").write_text(config.replace("250ms", "1s", 1))
    shutil.copy(DEPLOY / "alerts.yml", folder)
    (folder / "admin_key").write_text(ADMIN_KEY)
    with (log := folder / "prometheus.log").open("wb") as output:
        process = await asyncio.create_subprocess_exec(
            *("prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=prometheus"),
            "--web.listen-address=127.0.0.1:0",
            cwd=folder,
            stderr=output,
        )
    try:
        found = await eventually(
            lambda: re.search(r'Listening on".* address=(\S+)', log.read_text())
        )
        server = Prometheus(cluster.http, f"http://{found[1]}")
        await server.until(f"sum(up) == {len(cluster.workers) + len(cluster.gateways)}")
        yield server
    finally:
        process.kill()
        await process.wait()


def grafana_queries():
    dashboard = json.loads((DEPLOY / "grafana/dashboards/carpool.json").read_text())
    for panel in dashboard["panels"]:
        for target in panel.get("targets", ()):
            yield re.sub(r"\$__(rate_interval|range)", "5m", target["expr"]).replace("$route", ".*")


def test_the_configuration_is_valid(tmp_path):
    folder = shutil.copytree(DEPLOY, tmp_path / "deploy")
    (folder / "admin_key").write_text(ADMIN_KEY)
    promtool("check", "config", folder / "prometheus.yml")


async def test_it_scrapes_parts_that_want_the_admin_key(carpool, monkeypatch):
    monkeypatch.setenv("CARPOOL_API_KEY", "a tenant's")
    monkeypatch.setenv("CARPOOL_ADMIN_KEY", ADMIN_KEY)
    cluster = await carpool(**tomllib.loads((DEPLOY / "carpool.toml").read_text()))
    async with prometheus(cluster) as server:
        await server.until("sum(carpool_ready) == 2")


def test_each_alert_fires_when_it_should():
    promtool("test", "rules", Path(__file__).with_name("alerts.test.yml"))


async def test_every_panel_and_rule_finds_data_after_a_mixed_run(carpool, provider):
    cluster = await carpool(workers=2, processes=True, prices=PRICES)
    async with prometheus(cluster) as server:
        await (run := MixedRun(cluster, provider)).run()

        await server.until(f"sum(carpool_requests_total) == {run.results.total()}")
        await server.until(f"sum(carpool_provider_calls_total) == {provider.stats.calls}")
        await server.until(f"sum(carpool_provider_tokens_total) == {sum(run.tokens)}")
        queries = list(grafana_queries())
        assert len(queries) > 30
        for query in queries:
            values = await server.values(query)
            assert values and all(value >= 0 for value in values), query  # NaN is not.

        (group,) = (await server.api("rules"))["groups"]
        for rule in group["rules"]:
            assert rule["health"] == "ok", rule
            # Without its threshold, a rule must match something, or it could never fire.
            query = re.sub(r"^absent| (>|==) [\d.]+(?=\)?$)", "", rule["query"])
            assert await server.values(query), query
        for text in (await scrape(cluster)).texts:
            promtool("check", "metrics", input=text)


async def test_real_trouble_raises_its_alerts(carpool, provider):
    async def refuse(call, _):
        return error_for(call, 401 if call.prompt == "key" else 429, retry_after_s=550)

    cluster = await carpool(processes=True)
    async with prometheus(cluster) as server:
        await server.until("absent(ALERTS)")
        provider.hook = refuse
        await cluster.post(CHAT, chat("key"))
        await cluster.produce(event("1", chat("wait")))
        alerts = await server.alerting(
            *("CarpoolNeedsAnOperator", "CarpoolRequestsUnanswered"),
            *("CarpoolProviderThrottling", "CarpoolRoutePaused"),
        )
        assert "main fail with provider_auth" in alerts["CarpoolNeedsAnOperator"]

        await cluster.workers[0].kill()
        await server.alerting("CarpoolNoWorker", "CarpoolPartitionsUnserved", "CarpoolNotReady")
