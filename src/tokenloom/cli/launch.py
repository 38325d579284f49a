"""Commands that start the cluster's processes. Each imports only what its process needs."""

import os
import sys
from contextlib import ExitStack
from typing import Annotated

from cyclopts import Parameter, validators

from tokenloom import supervisor
from tokenloom.protocol.addresses import check_address, dialable
from tokenloom.protocol.limits import HANDSHAKE_ADDRESS, ROUTER_ADDRESS
from tokenloom.router.records import Policy
from tokenloom.worker.config import WorkerConfig

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Model = Annotated[
    str, Parameter(help="A GGUF file, a safetensors folder, or a Hugging Face repo[:quant].")
]
Listen = Annotated[str, Parameter(help="Where clients and detokenizers connect.")]
Handshake = Annotated[str, Parameter(help="Where workers connect.")]
PolicyFlag = Annotated[Policy, Parameter(help="How requests are shared out among workers.")]
WorkerFlags = Annotated[WorkerConfig | None, Parameter(name="*")]


def serve(
    model: Model = DEFAULT_MODEL,
    *,
    workers: Annotated[int, Parameter(validator=validators.Number(gte=1, lte=256))] = 1,
    listen: Listen = ROUTER_ADDRESS,
    handshake: Handshake = HANDSHAKE_ADDRESS,
    policy: PolicyFlag = "cache-aware",
    config: WorkerFlags = None,
) -> None:
    """Run a router, a detokenizer and workers, each in its own process.

    Parameters
    ----------
    workers
        How many workers to start.
    """
    check_address(listen)
    check_address(handshake)
    supervisor.check_free(listen, handshake)
    path = supervisor.pull(model)
    supervisor.supervise(path, workers, listen, handshake, config or WorkerConfig(), policy)


def router(
    *,
    listen: Listen = ROUTER_ADDRESS,
    handshake: Handshake = HANDSHAKE_ADDRESS,
    policy: PolicyFlag = "cache-aware",
    model: str = "",
    detokenizer: bool = True,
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

    check_address(listen)
    check_address(handshake)
    tokenizer = None
    if model:
        from tokenloom.models.resolve import resolve_tokenizer

        tokenizer = resolve_tokenizer(model)
    with ExitStack() as cleanup:

        def start_detokenizer() -> None:
            if detokenizer:
                flag = f"--router={dialable(listen)}"
                cleanup.callback(supervisor.start_command("detokenizer", "detokenizer", flag).stop)

        Router().run(listen, handshake, tokenizer, policy, start_detokenizer)


def worker(
    model: Model,
    *,
    connect: str = HANDSHAKE_ADDRESS,
    engine_index: Annotated[
        int | None, Parameter(validator=validators.Number(gte=0, lte=65_535))
    ] = None,
    config: WorkerFlags = None,
) -> None:
    """Run a worker, which joins the router whenever that is there.

    Parameters
    ----------
    connect
        The router's --handshake address.
    engine_index
        This worker's number on the wire. Default: a random one.
    """
    check_address(connect)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # before NumPy starts idle threads
    from tokenloom.models.resolve import resolve_model
    from tokenloom.worker.process import Worker

    Worker(resolve_model(model), config or WorkerConfig(), engine_index).run(connect)


def detokenizer(*, router: str = ROUTER_ADDRESS) -> None:
    """Run a detokenizer.

    Parameters
    ----------
    router
        The router's --listen address.
    """
    from tokenloom.router.detokenizer.process import run_detokenizer

    check_address(router)
    run_detokenizer(router)


def pull(model: Model = DEFAULT_MODEL) -> None:
    """Download and convert a model, and print the path of its GGUF file."""
    from tokenloom.models.resolve import resolve_model

    sys.stdout.buffer.write(os.fsencode(resolve_model(model).absolute()) + b"\n")
