"""What `embed` leaves in the data folder when it has started Carpool itself."""

import pytest

from carpool.schemas.settings.models import Settings
from carpool.workflows.disk.usage import measure
from carpool.workflows.ingest import EmbedJob, run_job
from tests.workflows.ingest.rig import corpus, texts


@pytest.mark.long
async def test_a_vector_rests_once_in_the_log_and_once_in_the_index(provider, tmp_path):
    provider.dimensions, own, data = 1536, texts(5000), tmp_path / "data"
    settings, raw = Settings(routes={"main": {"base_url": f"{provider.url}/v1"}}), 5000 * 6144
    for night in range(2):
        own[:50] = texts(50)
        job = EmbedJob(corpus(tmp_path, own)[0], tmp_path / "out.parquet", model="sim-embed")
        summary = (await run_job(job, settings=settings, data_dir=data)).summary
        held = measure(settings, data).bytes
        assert (summary.sent, summary.failed) == (50 if night else 5000, 0)
        assert held["answers"] < 0.02 * raw
        assert raw < held["stored"] < 1.1 * raw and raw < held["index"] < 1.1 * raw
