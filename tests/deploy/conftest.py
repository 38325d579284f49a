import json

import pytest

from tests.support.tiny_models import CHATML
from tokenloom.protocol.transport.addresses import free_port
from tokenloom.protocol.transport.keys import generate_keys


@pytest.fixture
def values(tmp_path):
    """A file of the chart's values, with everything switched on."""
    cluster, client = generate_keys(tmp_path / "keygen", clients=1)
    tiny = {"source": "/models/tiny.gguf", "flags": ["--threads=1"]}
    settings = {
        "image": {"repository": "images.example/tokenloom"},
        "keys": {"cluster": cluster.read_text(), "client": client.read_text(), "api": "secret"},
        "models": {
            "smol": None,
            "first": tiny | {"autoscaling": {"enabled": True}, "flags": ["-t", 1, "--alias=1st"]},
            "second": tiny | {"name": "Org/second v1.0", "gpus": 2, "replicas": 1},
        },
        "worker": {"chatTemplate": f"custom {CHATML}"},
        "frontend": {"replicas": 1},
        "ports": {name: free_port() for name in ("http", "clients", "workers", "probe")},
        "monitoring": {"serviceMonitor": True, "dashboard": True, "alerts": True},
    }
    (tmp_path / "values.json").write_text(json.dumps(settings))
    return tmp_path / "values.json"
