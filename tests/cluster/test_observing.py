"""Metrics, logs, spans and probes."""

import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.processes import run_cli, wait_until
from tokenloom.protocol.transport.addresses import free_port

ASKED = {"prompt": "a private matter", "max_tokens": 20, "ignore_eos": True}


def scrape(url):
    totals = {}
    for family in text_string_to_metric_families(httpx.get(f"{url}/metrics").text):
        for name, labels, value, *_ in family.samples:
            key = (
                name.removeprefix("tokenloom_") + labels.get("tier", "") + labels.get("status", "")
            )
            totals[key] = totals.get(key, 0) + value
    return totals


def test_metrics_count_what_happened_whichever_client_caused_it(cluster, tiny_model):
    cluster.router("--max-requests=4")
    cluster.frontend()
    with closing(HTTPConnection("127.0.0.1", cluster.port)) as waiting:
        waiting.request("POST", "/v1/completions", json.dumps(ASKED | {"n": 4}))
        cluster.wait_for(lambda status: status.open_requests)
        httpx.post(f"{cluster.url}/v1/completions", json=ASKED)
    cluster.idle()
    cluster.worker(tiny_model, '--name=a "quoted" \\ name', "--speculate=off")
    cluster.ready()
    httpx.post(f"{cluster.url}/v1/completions", json=ASKED)
    done = cluster.client.generate(ASKED["prompt"], max_new_tokens=10, ignore_eos=True)
    cluster.idle()
    seen = scrape(cluster.url)
    expected = {
        "generated_tokens_total": 30,
        "queue_seconds_count": 2,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 28,
        "prefilled_tokens_total": done.prompt_tokens + 1,
        "kv_capacity_tokens": 16_384,
        "refusals_total": 1,
        "http_requests_total200": seen["http_requests_total200"] or None,  # /health too
        "http_requests_total429": 1,
    } | dict.fromkeys(["migrations_total", "preemptions_total", "drafted_tokens_total"], 0)
    assert {name: seen[name] for name in expected} == expected
    hits = [seen[f"cached_tokens_total{tier}"] for tier in ("device", "host", "disk")]
    assert sum(hits) == done.cached_tokens > 0


@pytest.fixture
def collector():
    spans = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                spans.extend(span for scope in resource.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", spans
        server.shutdown()


def test_one_id_is_in_every_process_log_and_in_the_trace(
    cluster, tiny_model, collector, monkeypatch
):
    endpoint, spans = collector
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", endpoint)
    supervisor = cluster.serve(tiny_model, "--log-format=json", http=True)
    cluster.wait_for_http()
    trace, parent = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
    headers = {"x-request-id": "order.17", "traceparent": f"00-{trace}-{parent}-01"}
    body = ASKED | {"stream": True}
    httpx.post(f"{cluster.url}/v1/completions", json=body, headers=headers, timeout=60)
    supervisor.terminate()
    supervisor.wait()

    lines = [json.loads(line) for line in cluster.log.splitlines()]
    told = {line["process"] for line in lines if line.get("request_id") == "order.17"}
    assert told == {"frontend", "router", "worker", "detokenizer"}
    assert "private" not in cluster.log

    *phases, request = spans
    assert (request.trace_id.hex(), request.parent_span_id.hex()) == (trace, parent)
    assert [span.name for span in phases] == ["tokenize", "queue", "prefill", "decode"]
    assert all(span.parent_span_id == request.span_id for span in phases)
    assert all(span.start_time_unix_nano <= span.end_time_unix_nano for span in spans)
    facts = {each.key: each.value for each in request.attributes}
    assert facts["gen_ai.usage.output_tokens"].int_value == 20
    assert facts["tokenloom.request_id"].string_value == "order.17"


def test_a_failure_to_start_is_json_too():
    result = run_cli("worker", "absent.gguf", "--log-format=json")
    assert "does not exist" in json.loads(result.stderr)["message"]


def probe(port):
    try:
        paths = ("health", "ready")
        return [httpx.get(f"http://127.0.0.1:{port}/{path}").status_code for path in paths]
    except httpx.TransportError:
        return None


def test_probes_follow_what_a_process_can_do(cluster, tiny_model):
    workers_port, routers_port = free_port(), free_port()
    worker = cluster.worker(tiny_model, f"--probe=127.0.0.1:{workers_port}")
    assert wait_until(lambda: probe(workers_port)) == [200, 503]
    router = cluster.router(f"--probe=127.0.0.1:{routers_port}")
    wait_until(lambda: probe(workers_port) == probe(routers_port) == [200, 200])
    assert scrape(f"http://127.0.0.1:{routers_port}")["workers"] == 1
    worker.send_signal(signal.SIGSTOP)
    wait_until(lambda: probe(routers_port) == [200, 503])
    worker.send_signal(signal.SIGCONT)
    router.kill()
    wait_until(lambda: probe(workers_port) == [200, 503])


def test_a_worker_that_is_stuck_in_a_step_is_not_healthy(cluster, tiny_model):
    port, hold = free_port(), cluster.folder / "hold"
    hold.touch()
    cluster.router()
    plugin = f"--plugin=tests.support.plugins:HangsWhileThere:path={hold}"
    cluster.worker(tiny_model, f"--probe=127.0.0.1:{port}", plugin)
    wait_until(lambda: probe(port) == [200, 200])
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(cluster.client.generate, "Hi", max_new_tokens=1)
        wait_until(lambda: probe(port) == [503, 503])
        hold.unlink()
        assert answer.result().completion_tokens == 1
    wait_until(lambda: probe(port) == [200, 200])
