import pytest

from tests.rigs.scenes import Gate


@pytest.fixture
def gate(provider):
    provider.hook = gate = Gate(provider)
    return gate
