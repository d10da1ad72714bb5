"""Where settings come from, `init`, and what a slip in them is told."""

import re
import tomllib
from pathlib import Path

import pytest

from carpool.gateway.access import Access
from carpool.schemas.settings.environment import SetupError
from carpool.workflows.running.config import check_not_itself, load_settings, validated
from tests.rigs.commands import home as home
from tests.rigs.commands import invoke

pytestmark = pytest.mark.usefixtures("home")
ROUTE = '[routes.main]\nbase_url = "http://127.0.0.1:9000/v1"\n'


def test_flags_win_over_variables_and_variables_over_the_file(home, monkeypatch):
    text = f'workload = "rag"\n{ROUTE}[sharing]\nwindow_ms = 5\nmax_waiters = 7'
    (home / "carpool.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    monkeypatch.setenv("CARPOOL_SHARING__WINDOW_MS", "9")
    monkeypatch.setenv("CARPOOL_WORKLOAD", "extraction")
    monkeypatch.setenv("CARPOOL_ROUTES__OTHER__BASE_URL", "http://127.0.0.1:9002/v1")

    settings = load_settings(None, "http://127.0.0.1:9001", "ci")

    assert (settings.sharing.window_ms, settings.sharing.max_waiters) == (9, 7)
    assert settings.workload == "ci"
    assert [route.base_url for route in settings.routes.values()] == ["http://127.0.0.1:9001/v1"]


@pytest.mark.parametrize(
    ("upstream", "variable"),
    [
        ("https://api.openai.com/v1", "OPENAI_API_KEY"),
        ("http://localhost:4000", None),
        ("http://127.0.0.1:11434/v1", None),
        ("http://[::1]:8080", None),
        ("https://generativelanguage.googleapis.com/v1beta/openai/", "GEMINI_API_KEY"),
        ("https://provider.example/v1", None),
    ],
)
def test_a_providers_key_never_goes_to_another(monkeypatch, upstream, variable):
    monkeypatch.setenv("OPENAI_API_KEY", "key")
    monkeypatch.setenv("GEMINI_API_KEY", "key")
    assert load_settings(None, upstream).routes["main"].api_key_env == variable
    monkeypatch.setenv("CARPOOL_UPSTREAM_KEY", "key")
    assert load_settings(None, upstream).routes["main"].api_key_env == "CARPOOL_UPSTREAM_KEY"


def test_a_key_alone_makes_a_route(monkeypatch):
    monkeypatch.setenv("GOOGLE_API_KEY", "key")
    (route,) = load_settings(None).routes.values()
    assert (route.kind, route.api_key_env) == ("gemini", "GOOGLE_API_KEY")


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("[sharing]\ncache_ttl = 5", "sharing.cache_ttl: unknown name. Did you mean cache_ttl_s?"),
        ("[sharing]\nWindow_MS = 5", "Did you mean window_ms?"),
        ("[route.main]", "Did you mean routes?"),
        (ROUTE + 'api_key = "sk-secret"', "name that variable in api_key_env"),
        (ROUTE + 'api_key_env = "sk-secret"', "routes.main.api_key_env"),
        ("[sharing]\nembedding_ttl_s = 5", "belongs in [routes.<name>]"),
        ('[kafka]\nworkload = "ci"', "belongs above every table"),
        ('workload = "extractoin"', "not one of extraction, rag, ci"),
        ('[routes.main]\nbase_url = "localhost:9000"', "base_url: must be an http"),
        ("[sharing]\nwindow_ms = 5 ms", "line 2"),
        pytest.param("a = " + "[" * 100_000, "carpool.toml is n", id="deep"),
    ],
)
def test_a_slip_in_the_file_is_named_and_no_value_is_shown(home, text, why):
    (home / "carpool.toml").write_text(text)
    with pytest.raises(SetupError, match=re.escape(why)) as caught:
        load_settings(None)
    assert "sk-secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("variable", "why"),
    [
        ("CARPOOL_KAFKA_BOOTSTRAP_SERVERS", "Did you mean CARPOOL_KAFKA__BOOTSTRAP_SERVERS?"),
        ("CARPOOL_KAFKA__BOOTSTRAP_SERVER", "Did you mean bootstrap_servers?"),
        ("CARPOOL_KAFAK__PARTITIONS", "CARPOOL_KAFAK__PARTITIONS is not a setting"),
        ("CARPOOL_WORKLAOD", "CARPOOL_WORKLAOD is not a setting"),
        ("CARPOOL_BOOTSTRAP_SERVERS", "CARPOOL_KAFKA__BOOTSTRAP_SERVERS"),
        ("CARPOOL_TIMEOUT_S", "timeout_s: Input should be a valid number"),
        ("CARPOOL_SHARING", "cannot be read"),
    ],
)
def test_a_slip_in_a_variable_is_named(monkeypatch, variable, why):
    monkeypatch.setenv(variable, "x")
    with pytest.raises(SetupError, match=re.escape(why)):
        load_settings(None)


def test_a_variable_that_holds_a_key_is_no_slip(monkeypatch):
    monkeypatch.setenv("CARPOOL_ACME_KEY", "key")
    assert load_settings(None).tenants == {}


@pytest.mark.parametrize("host", ["127.0.0.1", "0.0.0.0"])
def test_a_route_to_carpools_own_address_is_refused(host):
    settings = load_settings(None, "http://localhost:8400/v1")
    check_not_itself(settings, host, 8401)
    with pytest.raises(SetupError, match="points at Carpool itself"):
        check_not_itself(settings, host, 8400)


def test_init_writes_settings_that_are_valid_with_or_without_its_examples(home):
    assert invoke("init", "--upstream", "http://127.0.0.1:11434").code == 0
    assert load_settings(None).routes["main"].base_url == "http://127.0.0.1:11434/v1"

    text = (home / "carpool.toml").read_text()
    examples = validated(tomllib.loads(re.sub(r"(?m)^# ", "", text)))
    assert examples.routes["main"].embedding_ttl_s == 30 * 86_400
    assert examples.workload == "extraction"


def test_init_names_the_key_that_is_set_and_never_writes_it(home, monkeypatch):
    monkeypatch.setenv("GEMINI_API_KEY", "very-secret")
    invoke("init")
    assert "very-secret" not in (home / "carpool.toml").read_text()
    assert load_settings(None).routes["gemini"].api_key_env == "GEMINI_API_KEY"


def test_init_never_overwrites(home):
    (home / "carpool.toml").write_text("mine")
    ran = invoke("init")
    assert (ran.code, (home / "carpool.toml").read_text()) == (1, "mine")
    assert "already exists" in ran.err


def test_the_containers_settings_let_a_gateway_listen_beyond_loopback(monkeypatch):
    for variable in ("OPENAI_API_KEY", "CARPOOL_API_KEY", "CARPOOL_ADMIN_KEY"):
        monkeypatch.setenv(variable, f"value-of-{variable}")
    monkeypatch.setenv("CARPOOL_PORT", "8400")
    monkeypatch.setenv("CARPOOL_KAFKA__BOOTSTRAP_SERVERS", "kafka:19092")

    settings = load_settings(Path(__file__).parents[2] / "deploy/carpool.toml")

    Access(settings).check_host("0.0.0.0")
    assert (list(settings.routes), settings.kafka.bootstrap_servers) == (["openai"], "kafka:19092")
