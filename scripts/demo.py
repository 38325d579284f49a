"""`make run`: start a cluster, stream one answer from it, and stop it."""

import subprocess
import sys
import time
from contextlib import suppress

from tokenloom import BlockingRouterClient, RouterUnavailable
from tokenloom.protocol.transport.addresses import free_address
from tokenloom.runtime.children import Child

QUESTION = "Why is the sky blue?"


def wait_until_ready(cluster: Child, address: str) -> bool:
    with BlockingRouterClient(address, timeout=1) as client:
        while cluster.process.poll() is None:
            with suppress(RouterUnavailable):
                if client.status().ready:
                    return True
            time.sleep(0.3)
    return False


def main() -> int:
    listen, handshake = (
        free_address(),
        free_address(),
    )  # so that it also works beside a running cluster
    flags = [f"--listen={listen}", f"--handshake={handshake}", "--no-http"]
    cluster = Child("the cluster", "tokenloom", ["serve", *sys.argv[1:], *flags])
    try:
        if not wait_until_ready(cluster, listen):
            return 1
        time.sleep(0.2)  # lets the cluster's own "ready" line come first
        print(f"\n> {QUESTION}", flush=True)
        ask = ["generate", "--chat", QUESTION, "--temperature=0", "--max-new-tokens=150"]
        status = subprocess.call([sys.executable, "-m", "tokenloom", *ask, f"--router={listen}"])
    except KeyboardInterrupt:
        return 130
    finally:
        cluster.stop()
    print("\nTo keep a cluster running: .venv/bin/tokenloom serve")
    print("Then open http://127.0.0.1:8000, or in another terminal: .venv/bin/tokenloom chat")
    return status


if __name__ == "__main__":
    sys.exit(main())
