"""Secrets in files."""

import pytest

from carpool.schemas.settings.environment import Secret, SetupError
from carpool.workflows.running.config import validated
from carpool.workflows.running.reloading import without_fixed_changes

ROUTE = {"base_url": "http://127.0.0.1:1/v1"}


@pytest.mark.parametrize("data", [b"sk-1", b"sk-1\n", b" sk-1\r\n\r\n", b"\xef\xbb\xbfsk-1\r\n"])
def test_what_editors_add_is_not_part_of_it(tmp_path, data):
    (file := tmp_path / "key").write_bytes(data)
    assert Secret(file, "api_key_file").read() == "sk-1"


@pytest.mark.parametrize(
    ("data", "why"),
    [
        (b"\n", "is empty"),
        (b"sk-1\nsk-2", "line break"),
        ("sk-1".encode("utf-16"), "not UTF-8"),
        (b"sk-1" * 20_000, "over 64 KiB"),
    ],
    ids=range(4),
)
def test_a_file_that_holds_no_secret_is_named_and_not_quoted(tmp_path, data, why):
    (file := tmp_path / "key").write_bytes(data)
    with pytest.raises(SetupError, match=why) as raised:
        Secret(file, "api_key_file").read()
    assert str(file) in str(raised.value)
    assert "sk-1" not in str(raised.value)


def test_a_secret_has_one_source():
    with pytest.raises(SetupError, match="api_key_env or api_key_file, not both"):
        validated({"routes": {"main": ROUTE | {"api_key_env": "KEY", "api_key_file": "key"}}})


def test_a_file_and_a_variable_with_one_key_are_one_account(tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", "sk-1")
    (file := tmp_path / "key").write_text("sk-1")
    routes = {"a": ROUTE | {"api_key_env": "KEY"}, "b": ROUTE | {"api_key_file": file}}
    settings = validated({"routes": routes, "tenants": {n: {"routes": [n]} for n in routes}})

    assert settings.policy().routes["a"].shares_account
    file.write_text("sk-2")
    assert not settings.policy().routes["a"].shares_account


def test_what_needs_a_restart_is_kept_and_named():
    gateway = {"memory_mb": 999, "max_backlog": 5}
    new = validated({"grace_s": 1, "timeout_s": 2, "kafka": {"partitions": 3}, "gateway": gateway})
    taken, waiting = without_fixed_changes(new, validated({}))

    assert waiting == ["grace_s", "kafka.partitions", "gateway.memory_mb"]
    assert (
        taken.model_dump()
        == validated({"timeout_s": 2, "gateway": {"max_backlog": 5}}).model_dump()
    )
