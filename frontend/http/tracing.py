"""OpenTelemetry spans, made once a request has ended, from the times that it noted."""

import os
import time
from collections.abc import Callable, Mapping
from itertools import pairwise

from tokenloom.frontend.api.request import ApiRequest, ModelRequest
from tokenloom.protocol.errors import StartupError

try:
    from opentelemetry import context, propagate, trace
except ImportError:
    _IS_INSTALLED = False
else:
    _IS_INSTALLED = True

_ENDPOINT_VARIABLES = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")


def start_exporting() -> Callable[[], object]:
    """Starts sending spans, if the usual variables name a collector.

    Returns the function that sends the last of them.
    """
    if not any(map(os.environ.get, _ENDPOINT_VARIABLES)):
        return lambda: None
    try:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError:
        raise StartupError(
            'exporting spans needs the otel extra; in a clone, run `pip install ".[otel]"`'
        ) from None
    os.environ.setdefault("OTEL_SERVICE_NAME", "tokenloom")
    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(provider)
    return provider.shutdown


def record(
    route: str, headers: Mapping[str, str], started: float, status: int, request: ModelRequest
) -> None:
    """Makes the span of a request that has ended, with one inside for each phase of an answer."""
    if not _IS_INSTALLED:
        return
    tracer, ended = trace.get_tracer("tokenloom"), time.time()
    # An app that we are mounted in may have begun a span for this request already.
    has_parent = trace.get_current_span().get_span_context().is_valid
    parent = context.get_current() if has_parent else propagate.extract(headers)
    span = tracer.start_span(
        f"POST {route}", parent, trace.SpanKind.SERVER, start_time=_ns(started)
    )
    if not span.is_recording():
        return
    span.set_attributes(
        {
            "http.route": route,
            "http.response.status_code": status,
            "tokenloom.request_id": request.caller.request_id,
        }
    )
    if status >= 500:
        span.set_status(trace.StatusCode.ERROR)
    if isinstance(request, ApiRequest):
        _describe_answer(span, request)
        for (name, start), (_, end) in pairwise([*_phases(started, request), ("", ended)]):
            inside = trace.set_span_in_context(span)
            tracer.start_span(name, inside, start_time=_ns(start)).end(_ns(end))
    span.end(_ns(ended))


def _describe_answer(span: "trace.Span", request: ApiRequest) -> None:
    counts, origin = request.usage.counts(), request.usage.origin
    span.set_attributes(
        {
            "gen_ai.usage.input_tokens": counts.prompt,
            "gen_ai.usage.output_tokens": counts.completion,
            "tokenloom.cached_tokens": counts.cached,
        }
    )
    if origin:
        span.set_attributes(
            {"gen_ai.response.model": origin.model, "tokenloom.worker": origin.worker}
        )


def _phases(started: float, request: ApiRequest) -> list[tuple[str, float]]:
    """Returns each phase with its start. An unstreamed answer does not show its prefill's end."""
    sent, first_part = request.usage.sent_at, request.usage.first_part
    if not (sent and first_part):  # the router has told nothing of its times
        return [("tokenize", started), *([("queue", sent)] if sent else [])]
    first, origin = first_part
    placed = min(sent + origin.queued_seconds, first)
    queued = min(sent + origin.tokenize_seconds, placed)
    working = [("prefill", placed), ("decode", first)]
    return [
        ("tokenize", started),
        ("queue", queued),
        *(working if request.is_streamed else [("generate", placed)]),
    ]


def _ns(seconds: float) -> int:
    return int(seconds * 1e9)
