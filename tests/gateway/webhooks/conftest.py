import pytest

from tests.rigs.webhooks import ENVIRONMENT, Receiver


@pytest.fixture(scope="module", autouse=True)
def hook_secrets():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in ENVIRONMENT.items():
            patch.setenv(name, value)
        yield


@pytest.fixture
async def receiver():
    async with Receiver() as running:
        yield running
