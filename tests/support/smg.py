"""The real SMG gateway, on loopback, in front of real workers."""

import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import openai

from tests.support.processes import free_address, wait_until


def handshake_address(socket_path):
    """SMG derives its handshake port from the path, by FNV-1a."""
    digest = 0xCBF29CE484222325
    for byte in str(socket_path).encode():
        digest = (digest ^ byte) * 0x100000001B3 % 2**64
    return f"tcp://127.0.0.1:{20_000 + digest % 10_000}"


@contextmanager
def gateway(cluster, tokenizer_folder, model, *flags_of_each_worker):
    path = cluster.folder / "engine"
    port, metrics_port = (free_address().rpartition(":")[2] for _ in range(2))
    command = [
        *(Path(sys.executable).with_name("smg"), "launch", "--backend", "tokenspeed"),
        *("--worker-urls", f"ipc://{path}", "--model-path", tokenizer_folder),
        *("--zmq-engine-count", len(flags_of_each_worker), "--host", "127.0.0.1", "--port", port),
        *("--prometheus-host", "127.0.0.1", "--prometheus-port", metrics_port),
    ]
    log = cluster.folder / "smg.log"
    with log.open("w") as output:
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output)
    try:
        cluster.handshake = handshake_address(path)
        for flags in flags_of_each_worker:
            cluster.worker(model, *flags)
        with openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1", api_key="unused", max_retries=0
        ) as client:

            def answers():
                assert process.poll() is None
                with suppress(openai.APIError):
                    return client.completions.create(
                        model=str(tokenizer_folder), prompt="Hi", max_tokens=1
                    )

            wait_until(answers, seconds=120)
            yield client
    finally:
        process.kill()
        process.wait()
        print(log.read_text()[-4000:])
