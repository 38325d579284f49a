"""Commands that start the cluster's processes. Each imports only what its process needs."""

import os
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from tokenloom import supervisor
from tokenloom.protocol.addresses import check_address
from tokenloom.protocol.keys import generate_keys, load_cluster_key
from tokenloom.protocol.limits import HANDSHAKE_ADDRESS, ROUTER_ADDRESS
from tokenloom.router.config import RouterConfig
from tokenloom.worker.config import WorkerConfig

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Model = Annotated[
    str, Parameter(help="A GGUF file, a safetensors folder, or a Hugging Face repo[:quant].")
]
ClusterKey = Annotated[Path | None, Parameter(help="The cluster.key from `tokenloom keygen`.")]
RouterFlags = Annotated[RouterConfig | None, Parameter(name="*")]
WorkerFlags = Annotated[WorkerConfig | None, Parameter(name="*")]


def serve(
    model: Model = DEFAULT_MODEL,
    *,
    workers: Annotated[int, Parameter(validator=validators.Number(gte=1, lte=256))] = 1,
    key: ClusterKey = None,
    routing: RouterFlags = None,
    config: WorkerFlags = None,
) -> None:
    """Run a router, a detokenizer and workers, each in its own process, and keep them running.

    Parameters
    ----------
    workers
        How many workers to start.
    """
    routing = routing or RouterConfig()
    routing.check(load_cluster_key(key))
    supervisor.check_free(routing.listen, routing.handshake)
    supervisor.Supervisor(routing, key).run(
        supervisor.pull(model), workers, config or WorkerConfig()
    )


def router(
    *,
    model: str = "",
    detokenizer: bool = True,
    key: ClusterKey = None,
    routing: RouterFlags = None,
) -> None:
    """Run a router.

    Parameters
    ----------
    model
        Take the vocabulary and chat template from this model, not from the first worker.
    detokenizer
        Start a detokenizer process too.
    """
    from tokenloom.router.process import Router

    config, loaded_key = routing or RouterConfig(), load_cluster_key(key)
    config.check(loaded_key)
    tokenizer = None
    if model:
        from tokenloom.models.resolve import resolve_tokenizer

        tokenizer = resolve_tokenizer(model)
    with ExitStack() as cleanup:

        def start_detokenizer() -> None:
            if detokenizer:
                cleanup.enter_context(supervisor.own_detokenizer(config.listen, key))

        Router().run(config, loaded_key, tokenizer, start_detokenizer)


def worker(
    model: Model,
    *,
    connect: tuple[str, ...] = (HANDSHAKE_ADDRESS,),
    engine_index: Annotated[
        int | None, Parameter(validator=validators.Number(gte=0, lte=65_535))
    ] = None,
    key: ClusterKey = None,
    config: WorkerFlags = None,
) -> None:
    """Run a worker, which joins each router whenever that is there.

    Parameters
    ----------
    connect
        A router's --handshake address. May be repeated, or list several with commas.
    engine_index
        This worker's number on the wire. Default: a random one.
    """
    addresses = list(dict.fromkeys(part.strip() for each in connect for part in each.split(",")))
    for address in addresses:
        check_address(address)
    loaded_key = load_cluster_key(key)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # before NumPy starts idle threads
    from tokenloom.models.resolve import resolve_model
    from tokenloom.worker.process import Worker

    Worker(resolve_model(model), config or WorkerConfig(), engine_index, loaded_key).run(addresses)


def detokenizer(*, router: str = ROUTER_ADDRESS, key: ClusterKey = None) -> None:
    """Run a detokenizer.

    Parameters
    ----------
    router
        The router's --listen address.
    """
    from tokenloom.router.detokenizer.process import run_detokenizer

    check_address(router)
    run_detokenizer(router, load_cluster_key(key))


def keygen(
    folder: Path = Path("keys"),
    *,
    clients: Annotated[int, Parameter(validator=validators.Number(gte=0, lte=10_000))] = 1,
) -> None:
    """Make a cluster's keys, or add clients to those in FOLDER.

    Parameters
    ----------
    folder
        Where cluster.key and the clients' keys go.
    clients
        How many client keys to add.
    """
    print(*generate_keys(folder, clients), sep="\n")


def pull(model: Model = DEFAULT_MODEL) -> None:
    """Download and convert a model, and print the path of its GGUF file."""
    from tokenloom.models.resolve import resolve_model

    sys.stdout.buffer.write(os.fsencode(resolve_model(model).absolute()) + b"\n")
