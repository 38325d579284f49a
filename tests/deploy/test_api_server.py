"""The chart, installed on a real Kubernetes control plane. It has no nodes, so no pod runs."""

import json
import subprocess
from contextlib import ExitStack

import pytest

from tests.deploy.programs import CHART, attempt, find, run
from tests.support.processes import wait_until
from tokenloom.protocol.transport.addresses import free_port

ANYTHING = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}

CLUSTER_FILE = """
models."Org/Rare v2" = { source = "/models/rare.gguf", load = "on-demand" }
tenants.search.keys = ["key-of-search"]
"""


def operators_type(kind):
    """It takes any object of that kind: the Prometheus operator's schema is not ours to ship."""
    plural, group = f"{kind.lower()}s", "monitoring.coreos.com"
    version = {"name": "v1", "served": True, "storage": True}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [version | {"schema": {"openAPIV3Schema": ANYTHING}}],
        },
    }


@pytest.fixture
def control_plane(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("KUBECONFIG", config := str(tmp_path / "kubeconfig"))
    store, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    port, key, tokens = free_port(), tmp_path / "accounts.key", tmp_path / "tokens.csv"
    run("openssl", "genrsa", "-out", key, "2048")
    tokens.write_text("token,admin,1,system:masters\n")
    server = (f"--server=https://127.0.0.1:{port}", "--insecure-skip-tls-verify")
    run("kubectl", "config", "set-cluster", "test", *server)
    run("kubectl", "config", "set-credentials", "test", "--token=token")
    run("kubectl", "config", "set-context", "test", "--cluster=test", "--user=test")
    run("kubectl", "config", "use-context", "test")
    with ExitStack() as cleanup:
        log = cleanup.enter_context((tmp_path / "log").open("w"))

        def start(name, *flags):
            process = subprocess.Popen([find(name), *flags], stdout=log, stderr=log)
            cleanup.callback(process.wait)
            cleanup.callback(process.kill)

        start(
            "etcd",
            f"--data-dir={tmp_path}/etcd",
            *(f"--listen-client-urls={store}", f"--advertise-client-urls={store}"),
            f"--listen-peer-urls={peers}",
        )
        start(
            "kube-apiserver",
            *(f"--etcd-servers={store}", f"--cert-dir={tmp_path}", f"--token-auth-file={tokens}"),
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", f"--secure-port={port}"),
            *("--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.0.0.0/24"),
            *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
            *("--service-account-issuer=test", "--feature-gates=HPAScaleToZero=true"),
        )
        wait_until(lambda: attempt("kubectl", "get", "--raw=/readyz").returncode == 0, 120)
        controllers = "--controllers=deployment,replicaset,serviceaccount,disruption"
        flags = (f"--kubeconfig={config}", "--secure-port=0", "--leader-elect=false")
        start("kube-controller-manager", controllers, *flags)
        yield


def items(kind, *flags):
    return json.loads(run("kubectl", "get", kind, "--output=json", *flags))["items"]


def test_it_installs_and_its_pods_are_admitted_under_the_restricted_profile(
    control_plane, values, tmp_path
):
    for kind in ("ServiceMonitor", "PrometheusRule"):
        run("kubectl", "apply", "-f", "-", input=json.dumps(operators_type(kind)))
    run("kubectl", "wait", "--for=condition=established", "crd", "--all")
    run("kubectl", "label", "namespace/default", "pod-security.kubernetes.io/enforce=restricted")
    rendered = run("helm", "template", "loom", CHART, "--values", values)
    run("kubectl", "apply", "--dry-run=server", "--validate=strict", "-f", "-", input=rendered)
    run("helm", "install", "loom", CHART, "--values", values)

    # Two routers, a frontend, and a worker for each model: no autoscaler runs here.
    pods = wait_until(lambda: len(found := items("pods")) == 5 and found)
    (on_gpu,) = [
        container
        for pod in pods
        for container in pod["spec"]["containers"]
        if "nvidia.com/gpu" in container["resources"]["requests"]
    ]
    assert on_gpu["resources"]["requests"]["nvidia.com/gpu"] == "2"
    assert on_gpu["image"].endswith(":0.1.0-cuda")

    def selected(labels):
        return sum(labels.items() <= pod["metadata"]["labels"].items() for pod in pods)

    services = [each for each in items("services") if "selector" in each["spec"]]
    assert [selected(each["spec"]["selector"]) for each in services] == [1, 2, 2]
    policies = [each["spec"]["podSelector"]["matchLabels"] for each in items("networkpolicies")]
    assert sum(map(selected, policies)) == 5
    wait_until(lambda: sum(each["status"]["expectedPods"] for each in items("pdb")) == 5)
    (scaler,) = items("hpa")
    run("kubectl", "get", "deployment", scaler["spec"]["scaleTargetRef"]["name"])
    run("helm", "upgrade", "loom", CHART, "--values", values, "--set=models.second=null")
    assert len(items("deployments")) == 3

    (file := tmp_path / "cluster.toml").write_text(CLUSTER_FILE)
    run("helm", "upgrade", "loom", CHART, "--values", values, f"--set-file=config={file}")
    assert sorted(each["spec"]["minReplicas"] for each in items("hpa")) == [0, 2]
    # The new routers' pods, which have the file, are admitted too.
    wait_until(lambda: "loom-tokenloom-config" in json.dumps(items("pods")))
