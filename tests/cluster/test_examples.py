import os
import re
import subprocess
import sys
from pathlib import Path

import httpx
import openai
import pytest

from tests.support.processes import wait_until
from tokenloom import RequestFailed

ROOT = Path(__file__).parents[2]


def run(script, cluster):
    environment = os.environ | {"TOKENLOOM_ROUTER": cluster.listen}
    command = [sys.executable, ROOT / "examples" / script]
    return subprocess.check_output(command, env=environment, text=True)


def test_the_scripts(real_cluster):
    lines = run("blocking_script.py", real_cluster).splitlines()
    assert len(lines) == 3 and lines[0].startswith("The capital of France is Paris")
    assert re.fullmatch(
        r"Review\(mood='\w+', stars=[1-5]\)\n", run("structured_output.py", real_cluster)
    )


def test_the_fastapi_app_and_the_api_mounted_in_it(real_cluster, cluster, monkeypatch):
    monkeypatch.setenv("TOKENLOOM_ROUTER", real_cluster.listen)
    flags = ("--app-dir", ROOT, "--port", cluster.port)
    cluster.start("examples.fastapi_app:app", *flags, module="uvicorn")
    wait_until(lambda: "Uvicorn running" in cluster.log)
    question = "What is the capital of France?"
    with httpx.Client(base_url=cluster.url, timeout=120) as http:
        own = http.get("/ask", params={"question": question}).text
        assert http.get("/ask", params={"question": "x " * 3000}).status_code == 400
        assert "<title>tokenloom" in http.get("/llm", follow_redirects=True).text
    mounted = openai.OpenAI(
        base_url=f"{cluster.url}/llm/v1", api_key="none"
    ).chat.completions.create(
        model="smol", messages=[{"role": "user", "content": question}], max_tokens=40, temperature=0
    )
    assert "Paris" in own and mounted.choices[0].message.content == own


def test_the_plugin(cluster, tiny_model, monkeypatch):
    monkeypatch.chdir(ROOT)
    cluster.serve(tiny_model, "--plugin=examples.worker_plugin:NormWatch:layer=0,limit=1")
    cluster.ready()
    with pytest.raises(RequestFailed, match="larger than 1"):
        cluster.client.generate("Hi", max_new_tokens=1)
    assert re.search(r"2 rows, largest norm \d", cluster.log)
