"""A real model on llama.cpp's server. Both are fetched once, into the user's cache."""

import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

import httpx2
import pytest

HERE = Path(__file__).parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "covey" / "real-model"
LLAMA_BUILD = "9222"
MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def installed_server():
    prefix = CACHE / f"llama.cpp-{LLAMA_BUILD}"
    if not (server := prefix / "bin" / "llama-server").exists():
        if not shutil.which("micromamba"):
            pytest.fail("llama.cpp is installed with micromamba. Put that on the PATH.", False)
        create = ["micromamba", "create", "--yes", "--quiet", "--prefix", prefix]
        source = ["--override-channels", "--channel", "conda-forge"]
        subprocess.run([*create, *source, f"llama.cpp={LLAMA_BUILD}=cpu*"], check=True)
    return server


def converted_model():
    if not (file := CACHE / f"{MODEL.partition('/')[2]}.gguf").exists():
        command = [os.environ["UV"], "run", "--quiet", "--script", HERE / "convert.py", MODEL, file]
        subprocess.run(command, check=True, env=os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"})
    return file


def is_healthy(address):
    try:
        return httpx2.get(f"{address}/health", trust_env=False).is_success
    except httpx2.TransportError:
        return False


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """The options of a role that uses it."""
    CACHE.mkdir(parents=True, exist_ok=True)
    command = [installed_server(), "--model", converted_model(), "--offline", "--no-ui"]
    command += ["--chat-template-file", HERE / "chat.jinja", "--ctx-size", "4096"]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # One thread: several spin while they wait for each other, and crawl on a busy machine.
    command += ["--threads", "1", "--parallel", "1", "--host", "127.0.0.1", "--port", str(port)]
    address, log = f"http://127.0.0.1:{port}", tmp_path_factory.mktemp("llama") / "log"
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            while not is_healthy(address):
                assert server.poll() is None, log.read_text()
                time.sleep(0.1)
            yield {
                "model": MODEL,
                "base_url": f"{address}/v1",
                "settings": {"temperature": 0, "max_tokens": 120},
                "limits": {"concurrency": 1},
            }
        finally:
            server.kill()
