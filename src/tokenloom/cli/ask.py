"""Commands that talk to a running cluster."""

import re
import sys
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Annotated, Any

import msgspec
from cyclopts import Parameter

from tokenloom.cli.flags import KeyFlag, ModelName, RouterFlag, Switch
from tokenloom.protocol.errors import InvalidRequest
from tokenloom.protocol.limits import ROUTER_ADDRESS
from tokenloom.protocol.status import ClusterStatus
from tokenloom.router.client.blocking import BlockingRouterClient
from tokenloom.router.client.options import PromptInput

_TERMINAL_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """The flags by which `generate` and `chat` choose a model and sample from it."""

    model: ModelName = None
    max_new_tokens: int | None = None
    """Most tokens in an answer. Default: until the model stops or the context is full."""
    temperature: float = 0.7
    """0 always takes the likeliest token."""
    top_p: float = 0.9
    """Sample among the likeliest tokens that make up this much probability."""
    top_k: int | None = None
    """Sample among this many likeliest tokens."""
    min_p: float | None = None
    """Skip tokens less likely than this share of the likeliest."""
    repetition_penalty: float | None = None
    """Above 1, discourages tokens that have appeared."""
    seed: int | None = None
    """Makes sampling repeatable."""
    stop: list[str] | None = None
    """End the answer before this text. May be repeated."""


SamplingFlags = Annotated[Sampling | None, Parameter(name="*")]


def generate(
    prompt: str,
    *,
    chat: Switch = False,
    router: RouterFlag = ROUTER_ADDRESS,
    key: KeyFlag = None,
    sampling: SamplingFlags = None,
) -> None:
    """Stream a continuation of PROMPT.

    Parameters
    ----------
    prompt
        The text to continue.
    chat
        Send it as a user's message, through the model's chat template.
    """
    with BlockingRouterClient(router, key=key) as client:
        _stream(client, [{"role": "user", "content": prompt}] if chat else prompt, sampling)


def chat(
    *,
    system: str | None = None,
    router: RouterFlag = ROUTER_ADDRESS,
    key: KeyFlag = None,
    sampling: SamplingFlags = None,
) -> None:
    """Hold a conversation, one message a line. Ctrl-D ends it.

    Parameters
    ----------
    system
        The system message.
    """
    interactive = sys.stdin.isatty()
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401 (gives `input` line editing)
    history = [{"role": "system", "content": system}] if system else []
    with BlockingRouterClient(router, key=key) as client, suppress(EOFError):
        client.status()  # fail before anything is typed
        while True:
            line = input("> " if interactive else "")
            if not line.strip():
                continue
            asked = [*history, {"role": "user", "content": line}]
            try:
                history = [
                    *asked,
                    {"role": "assistant", "content": _stream(client, asked, sampling)},
                ]
            except InvalidRequest as error:
                if not interactive:
                    raise
                print(f"error: {printable(str(error))}", file=sys.stderr)


def status(
    *, json: Switch = False, router: RouterFlag = ROUTER_ADDRESS, key: KeyFlag = None
) -> None:
    """Show the workers, their load, and the models' aliases.

    Parameters
    ----------
    json
        Print JSON.
    """
    with BlockingRouterClient(router, key=key) as client:
        cluster = client.status()
    if json:
        print(msgspec.json.format(msgspec.json.encode(cluster).decode()))
    else:
        _print_table(cluster)


def drain(worker: str, *, router: RouterFlag = ROUTER_ADDRESS, key: KeyFlag = None) -> None:
    """Move a worker's requests to the others, and have it exit.

    Parameters
    ----------
    worker
        Its name in `tokenloom status`.
    """
    with BlockingRouterClient(router, key=key) as client:
        names = [each.name for each in client.drain(worker).workers]
    outcome = "it first finishes what no other can take over" if worker in names else "drained"
    print(f"{outcome}; {len(set(names) - {worker})} other workers remain")


def printable(text: str) -> str:
    """Escapes control characters, so that the text cannot send commands to a terminal."""
    return _TERMINAL_CONTROLS.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


def _stream(client: BlockingRouterClient, prompt: PromptInput, sampling: Sampling | None) -> str:
    options: Any = asdict(sampling or Sampling())
    answer = ""
    try:
        for chunk in client.stream(prompt, **options):
            answer += chunk.text
            print(printable(chunk.text) if sys.stdout.isatty() else chunk.text, end="", flush=True)
    except BaseException:
        if answer:
            print()
        raise
    print()
    return answer


def _print_table(cluster: ClusterStatus) -> None:
    from rich.console import Console
    from rich.table import Table

    console = Console(markup=False, highlight=False, emoji=False)
    console.print(
        f"{'ready' if cluster.ready else 'not ready'}: workers {len(cluster.workers)}, "
        f"detokenizers {cluster.detokenizers}, open requests {cluster.open_requests}, "
        f"queued {cluster.queued_requests}"
    )
    table = Table(box=None, pad_edge=False)
    headings = ("worker", "model", "device", "kernels", "requests", "KV", "generated", "cached")
    for heading in (*headings, "drafts"):
        table.add_column(heading, overflow="fold")
    for worker in cluster.workers:
        cached = sum(worker.cached_tokens.values())
        table.add_row(
            *map(printable, (worker.name, worker.model, worker.device, worker.kernels)),
            f"{worker.requests}/{worker.max_seqs}",
            f"{worker.kv_tokens_used}/{worker.kv_tokens}",
            str(worker.generated_tokens),
            f"{cached / max(cached + worker.prefilled_tokens, 1):.0%}",
            f"{worker.accept_draft_tokens:.1f} in each of {worker.spec_verify_ct}",
        )
    if cluster.workers:
        console.print(table)
    for model in cluster.models:
        if model.aliases:
            print(printable(f"{model.name} also answers to {', '.join(model.aliases)}"))
        if names := ", ".join(each.name for each in model.adapters):
            print(printable(f"{model.name} has the adapters {names}"))
    for worker in cluster.workers:
        ailment = "stuck" if worker.is_stalled else worker.ailment
        remarks = [ailment, "leaving" * worker.is_leaving, "outdated" * worker.is_outdated]
        if any(remarks):
            print(printable(f"{worker.name} is {' and '.join(filter(None, remarks))}"))
