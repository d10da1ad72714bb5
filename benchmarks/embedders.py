"""What people use in place of `carpool embed`: a script of their own, or a library.

python embedders.py NAME IN.jsonl OUT.parquet BASE_URL MODEL TPM

Each runs in the peers' environment, holds every vector in memory, and cannot resume.
A TPM of 0 means no quota.
"""

import asyncio
import json
import random
import sys
import time
from base64 import b64decode

import numpy as np
import pyarrow
import pyarrow.parquet

BATCH, CALLS_AT_ONCE, ATTEMPTS = 512, 8, 8
GROUP_ROWS = 4096


def script(texts, url, model, tpm):
    """Asks for each distinct text once, in batches that are paced at 97% of the quota."""
    import aiohttp

    numbers = {}
    places = [numbers.setdefault(text, len(numbers)) for text in texts]
    distinct, matrix, free_at = list(numbers), None, 0.0

    async def call(session, batch):
        nonlocal free_at
        for attempt in range(ATTEMPTS):
            if tpm:
                turn = max(free_at, time.monotonic())
                free_at = turn + 60 * sum(len(text) / 4 for text in batch) / (0.97 * tpm)
                await asyncio.sleep(turn - time.monotonic())
            body = {"model": model, "input": batch, "encoding_format": "base64"}
            async with session.post(f"{url}/v1/embeddings", json=body) as response:
                if response.status != 429 and response.status < 500:
                    response.raise_for_status()
                    return json.loads(await response.read())["data"]
                wait_ms = float(response.headers.get("retry-after-ms", 500 << attempt))
            await asyncio.sleep(wait_ms / 1000 * (1 + random.random() / 2))
        raise RuntimeError("The provider went on refusing")

    async def take_turns(session, firsts):
        nonlocal matrix
        for first in firsts:
            for row in await call(session, distinct[first : first + BATCH]):
                vector = np.frombuffer(b64decode(row["embedding"]), "<f4")
                if matrix is None:
                    matrix = np.empty((len(distinct), len(vector)), np.float32)
                matrix[first + row["index"]] = vector

    async def main():
        firsts = iter(range(0, len(distinct), BATCH))
        async with aiohttp.ClientSession() as session:
            await asyncio.gather(*(take_turns(session, firsts) for _ in range(CALLS_AT_ONCE)))

    asyncio.run(main())
    return lambda rows: matrix[places[rows]]


def deluge(texts, url, model, tpm):
    from lm_deluge import embed

    # It has no setting for the address.
    build = embed._build_request
    embed._build_request = lambda *given: (f"{url}/v1/embeddings", {}, build(*given)[2])
    asking = embed.embed_parallel_async(
        texts,
        model=model,
        batch_size=embed.MAX_BATCH_SIZE,
        max_attempts=1000,
        max_requests_per_minute=10**6,
        max_tokens_per_minute=int(tpm) or 10**12,
        request_timeout=600,
        show_progress=False,
        encoding_format="base64",
    )
    return _decoding([each for batch in asyncio.run(asking) for each in batch.embeddings])


def baseten(texts, url, model, tpm):
    """It has no pacer, so under a quota it is given few calls at once and many retries."""
    from baseten_performance_client import PerformanceClient, RequestProcessingPreference

    client = PerformanceClient(base_url=url, api_key="none")
    preference = RequestProcessingPreference(
        batch_size=BATCH,
        max_chars_per_request=2**20,
        max_concurrent_requests=2 if tpm else CALLS_AT_ONCE,
        retry_budget_pct=3.0,
    )
    answer = client.embed(texts, model=model, encoding_format="base64", preference=preference)
    return _decoding([row.embedding for row in answer.data])


def _decoding(encoded):
    return lambda rows: np.stack([np.frombuffer(b64decode(each), "<f4") for each in encoded[rows]])


def main(name, source, out, url, model, tpm):
    with open(source) as file:
        rows = [json.loads(line) for line in file]
    embedder = {"script": script, "lm-deluge": deluge, "Baseten": baseten}[name]
    vectors_of = embedder([row["text"] for row in rows], url, model, float(tpm))

    def table(part):
        vectors = vectors_of(part)
        column = pyarrow.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
        return pyarrow.table({"id": [row["id"] for row in rows[part]], "embedding": column})

    plain = {"compression": "none", "use_dictionary": False, "write_statistics": False}
    with pyarrow.parquet.ParquetWriter(out, table(slice(1)).schema, **plain) as writer:
        for first in range(0, len(rows), GROUP_ROWS):
            writer.write_table(table(slice(first, first + GROUP_ROWS)))


if __name__ == "__main__":
    main(*sys.argv[1:])
