"""The workers and gateways of a run, with their tenants, and a supervisor's habits."""

import asyncio
import sys
from contextlib import suppress

from tests.chaos.routes import LIMITED, LIMITED_CALLS, READ_TIMEOUT_S, route_keys
from tests.rigs.cluster import Cluster, chat

TENANTS = ("red", "blue")
SECRET = "c2VjcmV0LWZvci10aGUtY2hhb3MtcnVu"


def key_of(tenant):
    return f"key-of-the-tenant-{tenant}"


def webhook(tenant, callback_url):
    return {
        "scheme": "token",
        "header": "x-token",
        "secret_env": "CHAOS_SECRET",
        "tenant": tenant,
        "body": chat("{{ payload.prompt }}"),
        "delivery_id": "{{ payload.entity }}.{{ payload.version }}",
        "entity": "{{ payload.entity }}",
        "version": "{{ payload.version }}",
        "quiet_ms": 200,
        "callback_url": f"{callback_url}/{tenant}",
        "callback_secret_env": "CHAOS_SECRET",
    }


class Stage(Cluster):
    def __init__(self, kafka, upstream, folder, callback_url=None, patch=None, **options):
        """`patch` is Python that each process runs before Carpool starts."""
        tenants = {name: {"api_key_env": f"CHAOS_KEY_{name}"} for name in (*TENANTS, LIMITED)}
        tenants[LIMITED] |= {"max_concurrency": LIMITED_CALLS, "rpm": 600}
        values = {
            "tenants": tenants,
            "webhooks": {name: webhook(name, callback_url) for name in TENANTS if callback_url},
            "route": {"read_timeout_s": READ_TIMEOUT_S},
            "grace_s": 15,
        }
        super().__init__(kafka, upstream, folder, processes=True, **values | options)
        self._env = {f"CHAOS_KEY_{name}": key_of(name) for name in tenants}
        self._env |= route_keys(self.values["routes"])
        self._env["CHAOS_SECRET"] = SECRET
        if patch:
            (folder / "sitecustomize.py").write_text(patch)
            self._env["PYTHONPATH"] = str(folder)
        self._exits = []

    @property
    def env(self):
        return super().env | self._env

    def parts(self, role):
        return self.workers if role == "worker" else self.gateways

    async def start(self, role):
        """A part may refuse to start while Kafka is hurt. A supervisor would try again."""
        for tries_left in reversed(range(5)):
            try:
                return await self._add(role, self.parts(role), process=True)
            except (AssertionError, TimeoutError) as error:
                if not tries_left or "Traceback" in str(error):
                    raise
                print(f"a {role} did not start: {str(error).strip()[-300:]}", file=sys.stderr)
                await asyncio.sleep(1)

    async def remove(self, role, part, *, kill):
        self._note_exit(part)
        self.parts(role).remove(part)
        try:
            if not kill and await asyncio.wait_for(part.stop(), self.settings.grace_s + 45):
                self._note_exit(part)
        except TimeoutError:
            self._exits.append(f"{part.log}: did not end on SIGTERM")
        finally:
            await part.kill()

    async def reload(self, verdict):
        """Send SIGHUP to every part. Each may refuse a good file while Kafka is hurt."""
        for part in (*self.workers, *self.gateways):
            logged = ""
            with suppress(AssertionError, TimeoutError):
                for _ in range(5):
                    if f"settings are {verdict}" in (logged := await part.reload()):
                        break
                    await asyncio.sleep(1)
            if f"settings are {verdict}" not in logged:
                self._exits.append(f"{part.log}: the settings were not {verdict}: {logged[-300:]}")

    def _note_exit(self, part):
        if (code := part.process.returncode) is not None:
            self._exits.append(f"{part.log}: status {code}: {part.log.read_text()[-300:]}")

    def exits(self):
        for part in (*self.workers, *self.gateways):
            self._note_exit(part)
        return list(dict.fromkeys(self._exits))
