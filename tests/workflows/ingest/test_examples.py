"""The RAG examples, with the real libraries and no network."""

import asyncio
import os
import shutil
import sys
import tomllib
from importlib.util import find_spec
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[3] / "examples" / "rag"
TPM = 120_000


async def ingest(cluster, script, folder, question):
    # LangChain would download the vocabulary that LlamaIndex ships.
    cache = Path(find_spec("llama_index.core").origin).parent / "_static" / "tiktoken_cache"
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, EXAMPLES / script, folder, question),
        env=os.environ | {"CARPOOL_URL": cluster.url, "TIKTOKEN_CACHE_DIR": str(cache)},
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
    )
    out, err = await process.communicate()
    assert process.returncode == 0, err.decode()
    return out.decode().strip()


@pytest.mark.parametrize(
    ("script", "kind"), [("with_langchain.py", list), ("with_llamaindex.py", str)]
)
@pytest.mark.long
async def test_a_second_ingestion_pays_for_one_changed_file(
    carpool, provider, tmp_path, script, kind
):
    route = tomllib.loads((EXAMPLES / "carpool.toml").read_text())["routes"]["main"]
    kept = {name: route[name] for name in route.keys() - {"base_url", "api_key_env"}}
    provider.tokens_per_min, provider.dimensions = TPM, 64
    cluster = await carpool(route=kept | {"tpm": TPM})
    (first := tmp_path / "first").mkdir()
    pages = [f"Page {n} says" + f" that {n} is a number," * 15 for n in range(40)]
    for number, page in enumerate(pages):
        (first / f"{number}.txt").write_text(page)

    found = await ingest(cluster, script, first, pages[7])
    assert found == "Indexed 40 chunks. Best match: 7.txt"
    sent = [each for call in provider.calls for each in call.inputs]
    assert (len(sent), {type(each) for each in sent}) == (40, {kind})
    # The library sent it all at once, and Carpool cut it to fit the limit.
    assert provider.stats.calls > 1 and provider.stats.throttled == 0
    assert max(call.prompt_tokens for call in provider.calls) < TPM / 40

    await cluster.workers.pop().stop()
    await cluster.add_worker()
    second = shutil.copytree(first, tmp_path / "another-checkout")
    (second / "3.txt").write_text(edited := "This page was rewritten.")
    assert await ingest(cluster, script, second, edited) == "Indexed 40 chunks. Best match: 3.txt"
    assert provider.stats.inputs == 41
