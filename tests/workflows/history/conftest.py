import pytest
import pytest_asyncio

from carpool.workflows.simulator import Simulator
from tests.workflows.history.mixed import SECRETS, MixedRun


@pytest_asyncio.fixture(scope="package", loop_scope="package")
async def run(kafka, tmp_path_factory):
    """A finished run of every kind of request. Its provider, worker and gateway have stopped."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in SECRETS.items():
            patch.setenv(name, value)
        provider = Simulator(api_key=SECRETS["TEST_PROVIDER_KEY"])
        await provider.start()
        mixed = MixedRun(kafka, provider, tmp_path_factory.mktemp("history"))
        async with mixed.cluster:
            try:
                await mixed.play()
            finally:
                await provider.stop()
            patch.undo()
            yield mixed
