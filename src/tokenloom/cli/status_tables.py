"""What `tokenloom status` prints."""

from collections.abc import Iterable, Iterator, Sequence

from rich.console import Console
from rich.table import Table

from tokenloom.cli.terminal import printable
from tokenloom.protocol.rules import ANONYMOUS
from tokenloom.protocol.status import ClusterStatus, ModelStatus, TenantStatus, WorkerStatus

_WORKERS = (
    "worker",
    "model",
    "device",
    "kernels",
    "requests",
    "KV",
    "generated",
    "cached",
    "drafts",
)
_MODELS = ("model", "state", "workers", "open", "idle")
_TENANTS = ("tenant", "weight", "open", "tokens left", "refused")
_USAGE = ("tenant", "model", "requests", "failed", "prompt", "cached", "generated")


def print_status(cluster: ClusterStatus) -> None:
    """Prints a line about the cluster, a table of each kind of thing in it, and any remarks."""
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(
        f"{'ready' if cluster.ready else 'not ready'}: workers {len(cluster.workers)}, "
        f"detokenizers {cluster.detokenizers}, open requests {cluster.open_requests}, "
        f"queued {cluster.queued_requests}"
    )
    tables = (
        _table(_WORKERS, map(_worker_row, cluster.workers)),
        _table(_MODELS, (_model_row(each) for each in cluster.models if each.state)),
        _table(
            _TENANTS,
            (
                _tenant_row(each)
                for each in cluster.tenants
                if each.name != ANONYMOUS or each.refusals
            ),
        ),
        _table(_USAGE, _usage_rows(cluster.tenants)),
    )
    for number, table in enumerate(each for each in tables if each.row_count):
        console.line(bool(number))
        console.print(table)
    for remark in _remarks(cluster):
        print(printable(remark))


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(printable(str(cell)) for cell in row))
    return table


def _worker_row(worker: WorkerStatus) -> Sequence[object]:
    cached = sum(worker.cached_tokens.values())
    return (
        *(worker.name, worker.model, worker.device, worker.kernels),
        f"{worker.requests}/{worker.max_seqs}",
        f"{worker.kv_tokens_used}/{worker.kv_tokens}",
        worker.generated_tokens,
        f"{cached / max(cached + worker.prefilled_tokens, 1):.0%}",
        f"{worker.accept_draft_tokens:.1f} in each of {worker.spec_verify_ct}",
    )


def _model_row(model: ModelStatus) -> Sequence[object]:
    idle = f"{model.idle_seconds:.0f} s" if model.ready and not model.open_calls else ""
    return model.name, model.state, model.workers, model.open_calls, idle


def _tenant_row(tenant: TenantStatus) -> Sequence[object]:
    most, limit = tenant.max_open_requests, tenant.tokens_per_minute
    return (
        tenant.name,
        f"{tenant.weight:g}",
        f"{tenant.open_requests}/{most}" if most else tenant.open_requests,
        f"{tenant.remaining_tokens}/{limit}" if limit else "",
        ", ".join(f"{count} for {reason}" for reason, count in tenant.refusals.items()),
    )


def _usage_rows(tenants: Iterable[TenantStatus]) -> Iterator[Sequence[object]]:
    for tenant in tenants:
        for each in tenant.usage:
            tokens = each.prompt_tokens, each.cached_tokens, each.generated_tokens
            yield tenant.name, each.model, each.requests, each.failures, *tokens


def _remarks(cluster: ClusterStatus) -> Iterator[str]:
    for model in cluster.models:
        if model.aliases:
            yield f"{model.name} also answers to {', '.join(model.aliases)}"
        if names := ", ".join(each.name for each in model.adapters):
            yield f"{model.name} has the adapters {names}"
        if model.problem:
            yield f"{model.name} did not load: {model.problem}"
    for worker in cluster.workers:
        ailment = "stuck" if worker.is_stalled else worker.ailment
        remarks = [ailment, "leaving" * worker.is_leaving, "outdated" * worker.is_outdated]
        remarks.append(f"a {worker.role} worker" * (worker.role != "both"))
        if any(remarks):
            yield f"{worker.name} is {' and '.join(filter(None, remarks))}"
    if cluster.reload_problem:
        yield f"the latest reload changed nothing: {cluster.reload_problem}"
