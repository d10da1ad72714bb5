from tests.gateway.conftest import cluster, prompt, running, sim  # noqa: F401
