"""Commands that talk to a running cluster."""

import sys
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
from cyclopts import Parameter

from tokenloom.cli.flags import KeyFlag, ModelName, RouterFlag, Switch
from tokenloom.cli.given import file_reader
from tokenloom.cli.terminal import printable
from tokenloom.protocol.errors import InvalidRequest
from tokenloom.protocol.limits import ROUTER_ADDRESS
from tokenloom.router.client.blocking import BlockingRouterClient
from tokenloom.router.client.options import PromptInput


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
ClusterOfFile = Annotated[
    Path | None, Parameter(help="A cluster file, for its router's address and its key.")
]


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
    *,
    json: Switch = False,
    router: RouterFlag = ROUTER_ADDRESS,
    key: KeyFlag = None,
    config: ClusterOfFile = None,
) -> None:
    """Show the workers, their load, the models and the tenants.

    Parameters
    ----------
    json
        Print JSON.
    """
    router, key = _find_cluster(config, router, key)
    with BlockingRouterClient(router, key=key) as client:
        cluster = client.status()
    if json:
        print(msgspec.json.format(msgspec.json.encode(cluster).decode()))
    else:
        from tokenloom.cli.status_tables import print_status

        print_status(cluster)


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


def reload(
    *, router: RouterFlag = ROUTER_ADDRESS, key: KeyFlag = None, config: ClusterOfFile = None
) -> None:
    """Have a running cluster read its file and its key again. A bad file changes nothing."""
    router, key = _find_cluster(config, router, key)
    for address in router.split(","):
        with BlockingRouterClient(address, key=key) as client:
            cluster = client.reload()
        states = ", ".join(f"{each.name} is {each.state}" for each in cluster.models)
        print(printable(f"reloaded {address.strip()}" + f": {states}" * bool(states)))


def _find_cluster(config: Path | None, router: str, key: Path | None) -> tuple[str, Path | None]:
    """Returns the router's address and the key, from a cluster file unless flags give them."""
    if config is None:
        return router, key
    file = file_reader(config, router=router)()
    return file.router_addresses, key or file.launch.key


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
