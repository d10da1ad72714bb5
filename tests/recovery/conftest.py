import pytest

from tests.recovery.scenes import Gate


@pytest.fixture
def gate(provider):
    provider.hook = gate = Gate(provider)
    return gate
