import pytest

from tests.rigs.cluster import chat
from tests.rigs.company import put
from tests.rigs.webhooks import SECRET


@pytest.fixture
def values(tmp_path):
    tenants = {name: {"api_key_file": put(tmp_path / name, name)} for name in ("acme", "poor")}
    tenants["poor"]["budget_usd"] = 1
    hook = {
        "scheme": "standard",
        "tenant": "acme",
        "body": chat("{{ payload.text }}", temperature=1),
    }
    hook |= {"secret_file": put(tmp_path / "hook", SECRET), "entity": "{{ payload.ticket }}"}
    return {
        "tenants": tenants,
        "prices": {"*": {"call": 1}},
        "webhooks": {"desk": hook},
        "route": {"max_concurrency": 4},
        "grace_s": 20,
    }
