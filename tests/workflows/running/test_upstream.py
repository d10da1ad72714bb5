"""Settings that are written for a route which a flag or a key makes."""

import pytest

from carpool.workflows.running.config import load_settings
from tests.rigs.commands import home as home

LOCAL = "http://127.0.0.1:11434/v1"


def routes(home, text, upstream=None):
    (home / "carpool.toml").write_text(text)
    return load_settings(None, upstream).routes


def test_they_hold_with_upstream(home, monkeypatch):
    monkeypatch.setenv("CARPOOL_ROUTES__MAIN__TPM", "500")
    (main,) = routes(home, "routes.main.embedding_ttl_s = 60", LOCAL).values()
    assert (main.base_url, main.embedding_ttl_s, main.tpm) == (LOCAL, 60, 500)


def test_another_providers_key_and_limits_do_not_follow_upstream(home):
    text = """[routes.main]
        base_url = "https://api.example.com/v1"
        api_key_env = "THEIR_KEY"
        rpm = 5
        embedding_ttl_s = 60"""
    (main,) = routes(home, text, LOCAL).values()
    assert (main.api_key_env, main.rpm, main.embedding_ttl_s) == (None, None, 60)


def test_they_hold_for_a_route_that_a_key_makes(home, monkeypatch):
    with pytest.raises(Exception, match="base_url"):
        routes(home, "routes.openai.embedding_ttl_s = 60")
    monkeypatch.setenv("OPENAI_API_KEY", "key")
    route = routes(home, "routes.openai.embedding_ttl_s = 60")["openai"]
    assert (route.api_key_env, route.embedding_ttl_s) == ("OPENAI_API_KEY", 60)
