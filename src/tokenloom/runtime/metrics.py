"""A router's status as Prometheus metrics."""

from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from operator import attrgetter
from typing import Any, get_args

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import HistogramMetricFamily, Metric

from tokenloom.protocol.status import ClusterStatus, Histogram, ModelState, TenantStatus

CONTENT_TYPE = CONTENT_TYPE_PLAIN_0_0_4

# The kind, the metric's name, the field of the status, and the help.
_Table = Iterable[tuple[type[Counter | Gauge], str, str, str]]

_OF_ROUTER: _Table = (
    (Gauge, "ready", "ready", "Whether some model can be served."),
    (Gauge, "detokenizers", "detokenizers", "Connected detokenizers."),
    (Gauge, "open_requests", "open_requests", "Requests that are waiting or running."),
    (Counter, "migrations", "migrations", "Requests moved from one worker to another."),
    (Counter, "refusals", "refusals", "Calls refused because of overload."),
    (Counter, "malformed_frames", "malformed_frames", "Frames that did not decode."),
)
_OF_MODEL: _Table = (
    (Gauge, "workers", "workers", "Connected workers."),
    (Gauge, "queued_requests", "queued_requests", "Requests that wait in the router."),
    (Counter, "generated_tokens", "generated_tokens", "Tokens generated through this router."),
    (Counter, "embedded_inputs", "embedded_inputs", "Inputs that were embedded or reranked."),
    (Counter, "embedded_tokens", "embedded_tokens", "The tokens of those inputs."),
    (Gauge, "model_open_calls", "open_calls", "Calls that wait for the model, or run on it."),
    (Gauge, "model_idle_seconds", "idle_seconds", "Since its last call ended."),
)
_OF_WORKER: _Table = (
    (Gauge, "worker_requests", "requests", "This router's requests on the worker."),
    (Gauge, "worker_slots", "max_seqs", "How many of those it decodes at once."),
    (Gauge, "worker_stalled", "is_stalled", "Whether it is stuck in a step."),
    (Gauge, "worker_set_aside", "is_set_aside", "Whether it is stalled, failing or slow."),
    (Gauge, "worker_outdated", "is_outdated", "Whether a newer revision takes the new calls."),
    (Gauge, "kv_used_tokens", "kv_tokens_used", "KV cells that running requests hold."),
    (Gauge, "kv_capacity_tokens", "kv_tokens", "KV cells in all."),
    (Counter, "prefilled_tokens", "prefilled_tokens", "Prompt tokens that were computed."),
    (Counter, "drafted_tokens", "drafted_tokens", "Draft tokens that were verified."),
    (Counter, "accepted_draft_tokens", "accepted_tokens", "Draft tokens that were kept."),
    (Counter, "preemptions", "preemptions", "Requests paused for lack of KV cells."),
    (Counter, "encoded_images", "encoded_images", "Images that its projector has encoded."),
    (Counter, "kv_fetched_bytes", "fetched_bytes", "KV state that it has taken from peers."),
    (Counter, "kv_supplied_bytes", "supplied_bytes", "KV state that it has sent to peers."),
)
_OF_TENANT: _Table = (
    (Gauge, "tenant_weight", "weight", "Its share, against other tenants' weights."),
    (Gauge, "tenant_open_requests", "open_requests", "Its requests that wait or run."),
    (Gauge, "tenant_max_open_requests", "max_open_requests", "Its limit on those, if it has one."),
    (Gauge, "tenant_tokens_per_minute", "tokens_per_minute", "Its limit, if it has one."),
    (Gauge, "tenant_remaining_tokens", "remaining_tokens", "What that limit allows it now."),
)
_OF_USAGE = (
    ("requests", "Its requests that have ended."),
    ("failures", "Those that the cluster could not finish."),
    ("prompt_tokens", "The tokens of its prompts and inputs."),
    ("cached_tokens", "Those that were found in a cache."),
    ("generated_tokens", "The tokens of its answers."),
)
_LATENCIES = (
    ("queue_seconds", "queue", "From arriving, or losing a worker, to being sent to one."),
    ("time_to_first_token_seconds", "first_token", "From arriving to the first token."),
    ("inter_token_latency_seconds", "between_tokens", "For each later token."),
)
_TIERS = ("device", "host", "disk", "peer")


def render(status: ClusterStatus | None) -> bytes:
    """Returns a status in Prometheus's text format, or for None, only that no router answers."""
    return generate_latest(_Collector(status))


class _Collector:
    def __init__(self, status: ClusterStatus | None) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        """Yields the metrics of the router, its models, its workers and its tenants."""
        status = self._status
        yield Gauge("tokenloom_router_up", "Whether the router answered.", status is not None)
        if status is None:
            return
        yield from _families(_OF_ROUTER, [status], [], lambda _: [])
        yield from _families(_OF_MODEL, status.models, ["model"], lambda model: [model.name])
        is_refused = bool(status.reload_problem)
        yield Gauge("tokenloom_reload_failed", "Whether the latest reload was refused.", is_refused)
        states = Gauge("tokenloom_model_state", "1 for its state.", labels=["model", "state"])
        for model in status.models:
            for state in get_args(ModelState):
                states.add_metric([model.name, state], model.state == state)
        yield states
        yield from _of_tenants(status.tenants)
        labels = ["model", "worker"]
        yield from _families(_OF_WORKER, status.workers, labels, attrgetter("model", "name"))
        hits = Counter(
            "tokenloom_cached_tokens", "Prompt tokens found in a cache.", labels=[*labels, "tier"]
        )
        for worker in status.workers:
            for tier in _TIERS:
                hits.add_metric(
                    [worker.model, worker.name, tier], worker.cached_tokens.get(tier, 0)
                )
        yield hits
        fetches = Counter(
            "tokenloom_kv_fetches", "Its fetches from peers.", labels=[*labels, "outcome"]
        )
        for worker in status.workers:
            for outcome, count in worker.fetches.items():
                fetches.add_metric([worker.model, worker.name, outcome], count)
        yield fetches
        adapted = Counter(
            "tokenloom_adapter_requests", "Requests with an adapter.", labels=["model", "adapter"]
        )
        for model in status.models:
            for adapter in model.adapters:
                adapted.add_metric([model.name, adapter.name], adapter.requests)
        yield adapted
        for name, field, text in _LATENCIES:
            family = HistogramMetricFamily(f"tokenloom_{name}", text, labels=["model"])
            for model in status.models:
                histogram = getattr(model.latencies, field)
                family.add_metric([model.name], _buckets(histogram), histogram.sum)
            yield family


def _of_tenants(tenants: list[TenantStatus]) -> Iterator[Metric]:
    yield from _families(_OF_TENANT, tenants, ["tenant"], lambda tenant: [tenant.name])
    for field, text in _OF_USAGE:
        family = Counter(f"tokenloom_tenant_{field}", text, labels=["tenant", "model"])
        for tenant in tenants:
            for usage in tenant.usage:
                family.add_metric([tenant.name, usage.model], getattr(usage, field))
        yield family
    family = Counter("tokenloom_tenant_refusals", "Its refused calls.", labels=["tenant", "reason"])
    for tenant in tenants:
        for reason, count in tenant.refusals.items():
            family.add_metric([tenant.name, reason], count)
    yield family


def _families(
    table: _Table, subjects: list[Any], labels: list[str], values: Callable[[Any], Iterable[str]]
) -> Iterator[Metric]:
    for kind, name, field, text in table:
        family = kind(f"tokenloom_{name}", text, labels=labels)
        for subject in subjects:
            if (value := getattr(subject, field)) is not None:
                family.add_metric(list(values(subject)), value)
        yield family


def _buckets(histogram: Histogram) -> list[tuple[str, float]]:
    bounds = [*map(str, histogram.bounds), "+Inf"]
    return list(zip(bounds, accumulate(histogram.counts), strict=True))
