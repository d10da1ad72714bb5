"""llama.cpp's server with three small models, all kept in a cache folder apart from the project."""

import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest
from platformdirs import user_cache_path

CACHE = Path(os.environ.get("CARPOOL_TEST_CACHE") or user_cache_path("carpool") / "real")
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
RERANKING_MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"


def run(*command):
    subprocess.run(command, check=True, env=os.environ | {"HF_HOME": str(CACHE / "hub")})


def program(name, package):
    """A program on the PATH, or else conda-forge's build of it."""
    if found := shutil.which(name):
        return found
    path = CACHE / name / "bin" / name
    if not path.exists():
        if not shutil.which("micromamba"):
            pytest.fail(f"Put {name} on the PATH, or micromamba to fetch it", pytrace=False)
        channel = ("--override-channels", "-c", "conda-forge")
        run("micromamba", "create", "-y", "-q", "-p", CACHE / name, *channel, package)
    return path


def model_file(model):
    path, tools = CACHE / f"{Path(model).name}.gguf", CACHE / "tools"
    if not path.exists():
        python = tools / "bin" / "python"
        run(sys.executable, "-m", "venv", tools)
        needs = ("gguf", "huggingface-hub", "ml-dtypes", "safetensors")
        run(python, "-m", "pip", "install", "--quiet", *needs)
        run(python, Path(__file__).with_name("to_gguf.py"), model, draft := CACHE / "draft")
        draft.rename(path)
    return path


@contextmanager
def llama_server(model, folder, *options, slots=1, port=0, name=None):
    command = [program("llama-server", "llama.cpp=*=cpu*"), "-m", model_file(model), *options]
    with socket.create_server(("127.0.0.1", port)) as free:
        port = free.getsockname()[1]
    # With one slot, the arithmetic does not depend on what else is being computed.
    command += ["--alias", name or model, "--port", str(port)]
    command += ["--parallel", str(slots), "--threads", "1"]
    url, log = f"http://127.0.0.1:{port}", folder / "llama.log"
    with log.open("wb") as out, subprocess.Popen(command, stdout=out, stderr=out) as server:
        try:
            while True:
                assert server.poll() is None, log.read_text()
                with suppress(httpx.TransportError):
                    if httpx.get(f"{url}/health").is_success:
                        break
                time.sleep(0.2)
            yield url
        finally:
            server.kill()


@pytest.fixture(scope="session")
def chat_server(tmp_path_factory):
    options = ("--ctx-size", "1024", "--no-cache-prompt")
    with llama_server(CHAT_MODEL, tmp_path_factory.mktemp("chat"), *options) as url:
        yield url


@pytest.fixture(scope="session")
def embedding_server(tmp_path_factory):
    with llama_server(EMBEDDING_MODEL, tmp_path_factory.mktemp("embed"), "--embeddings") as url:
        yield url


@pytest.fixture(scope="session")
def reranking_server(tmp_path_factory):
    with llama_server(RERANKING_MODEL, tmp_path_factory.mktemp("rerank"), "--reranking") as url:
        yield url
