"""Several prompts at once from a plain script: python examples/blocking_script.py"""

import os
from concurrent.futures import ThreadPoolExecutor

from tokenloom import BlockingRouterClient

ROUTER = os.environ.get("TOKENLOOM_ROUTER", "tcp://127.0.0.1:30400")

with BlockingRouterClient(ROUTER) as client, ThreadPoolExecutor() as threads:

    def complete(country: str) -> str:
        prompt = f"The capital of {country} is"
        return prompt + client.generate(prompt, max_new_tokens=8, temperature=0, stop=".").text

    # The threads share one connection, and a worker decodes their requests as one batch.
    print(*threads.map(complete, ["France", "Japan", "Italy"]), sep="\n")
