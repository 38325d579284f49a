"""Commands that start the cluster's processes. Each imports only what its process needs."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from tokenloom import BlockingRouterClient
from tokenloom.cli.flags import (
    DEFAULT_MODEL,
    ClusterKey,
    ConfigFlag,
    FrontendFlags,
    KeyFlag,
    LogFlags,
    Model,
    PrefillWorkers,
    ProbeFlag,
    RouterFlag,
    RouterFlags,
    Switch,
    TotalMemory,
    WorkerFlags,
    router_addresses,
)
from tokenloom.cli.given import file_reader
from tokenloom.frontend.http.config import FrontendConfig
from tokenloom.launch import supervisor
from tokenloom.launch.cluster_file.contents import ClusterFile
from tokenloom.launch.commands import pull
from tokenloom.launch.roles import check_split
from tokenloom.launch.router_rules import rules_of_file, rules_without_file
from tokenloom.protocol.chat_format import FormatName
from tokenloom.protocol.errors import StartupError
from tokenloom.protocol.limits import DRAIN_SECONDS, HANDSHAKE_ADDRESS, ROUTER_ADDRESS
from tokenloom.protocol.transport.addresses import check_address, dialable, listen_on
from tokenloom.protocol.transport.keys import load_cluster_key
from tokenloom.router.config import RouterConfig
from tokenloom.runtime.lifecycle import reload_on_hangup
from tokenloom.runtime.logs import LogConfig, set_up_logging
from tokenloom.worker.config import WorkerConfig


def serve(
    model: Model = DEFAULT_MODEL,
    *,
    config: ConfigFlag = None,
    workers: Annotated[int | None, Parameter(validator=validators.Number(gte=1, lte=256))] = None,
    prefill_workers: PrefillWorkers = 0,
    total_memory_mb: TotalMemory = None,
    http: bool = True,
    key: ClusterKey = None,
    frontend: FrontendFlags = None,
    routing: RouterFlags = None,
    settings: WorkerFlags = None,
    logs: LogFlags = None,
) -> None:
    """Run a router, a detokenizer, workers and the HTTP frontend, and keep them running.

    llama-server's flags, such as -m, -hf, -c, -np and -ngl, work too.

    Parameters
    ----------
    workers
        How many workers to start. Default: one, or as many as the GPUs hold on their own.
    http
        Start the HTTP frontend.
    """
    set_up_logging("serve", logs)
    if config:
        own = {"workers": workers, "total_memory_mb": total_memory_mb, "http": http, "key": key}
        own["prefill_workers"] = prefill_workers
        _serve_file(file_reader(config, frontend, routing, settings, logs, model=model, **own))
        return
    if total_memory_mb:
        raise StartupError("--total-memory-mb goes with --config; one model has --host-memory-mb")
    routing, frontend = routing or RouterConfig(), frontend or FrontendConfig()
    routing.check(load_cluster_key(key))
    supervisor.check_free(routing.listen, routing.handshake)
    frontend.check(routing.insecure or not http)
    if http:
        listen_on(frontend.host, frontend.port, "--port").close()
    settings = settings or WorkerConfig()
    settings.check_exposure(bool(key), [dialable(routing.handshake)])
    check_split(settings, workers or 1, prefill_workers)
    supervisor.Supervisor(routing, frontend if http else None, key, frontend.drain_seconds).run(
        pull(model, with_projector=not settings.mmproj), workers, settings, prefill_workers
    )


def _serve_file(read: Callable[[], ClusterFile]) -> None:
    from tokenloom.launch.file_supervisor import FileSupervisor, check_servable

    file = read()
    set_up_logging("serve", file.logs)
    check_servable(file)
    supervisor.check_free(file.router.listen, file.router.handshake)
    if file.launch.http:
        listen_on(file.frontend.host, file.frontend.port, "--port").close()
    FileSupervisor(file, read).serve()


def router(
    *,
    config: ConfigFlag = None,
    model: str = "",
    name: str = "",
    chat_template: Path | None = None,
    chat_format: FormatName | None = None,
    detokenizer: bool = True,
    probe: ProbeFlag = None,
    key: ClusterKey = None,
    routing: RouterFlags = None,
    logs: LogFlags = None,
) -> None:
    """Run a router.

    Parameters
    ----------
    model
        Take the vocabulary and chat template from this model, for all workers without a --name.
    name
        The name by which requests choose --model. Default: as it is written there.
    chat_template
        A Jinja file, or a name such as chatml, to use instead of the chat template of --model.
    chat_format
        How --model writes tool calls. Default: as its chat template does.
    detokenizer
        Start a detokenizer process too.
    """
    from tokenloom.router.process import OwnModel, Router

    process = Router()
    if config:
        reload_on_hangup(process.ask_for_reload)
        read = file_reader(config, routing, logs, key=key, probe=probe, detokenizer=detokenizer)
        file = read()
        routing, logs, loaded_key = file.router, file.logs, file.key
        key, probe, detokenizer = file.launch.key, file.launch.probe, file.launch.detokenizer
        read_rules = rules_of_file(file, read)
    else:
        routing, loaded_key = routing or RouterConfig(), load_cluster_key(key)
        read_rules = rules_without_file(key, loaded_key)
    set_up_logging("router", logs or LogConfig())
    routing.check(loaded_key)
    listen = routing.listen
    own_model = None
    if model:
        from tokenloom.models.resolve import resolve_tokenizer
        from tokenloom.models.template_file import read_template

        template = read_template(chat_template) if chat_template else None
        own_model = OwnModel(name or model, resolve_tokenizer(model), template, chat_format)
    elif chat_template or chat_format:
        flag = "--chat-template" if chat_template else "--chat-format"
        raise StartupError(f"{flag} goes with --model; or give it to the model's workers")
    with ExitStack() as cleanup:

        def on_listening() -> None:
            if detokenizer:
                cleanup.enter_context(supervisor.own_detokenizer(listen, key))
            if probe:
                from tokenloom.router.probe_routes import probe_routes
                from tokenloom.runtime.probe import serve_probe

                client = BlockingRouterClient(dialable(listen), timeout=1, key=key)
                serve_probe(probe, probe_routes(client, detokenizer))

        process.run(routing, loaded_key, own_model, read_rules, on_listening)


def frontend(
    *,
    config: ConfigFlag = None,
    router: RouterFlag = ROUTER_ADDRESS,
    key: KeyFlag = None,
    insecure: Switch = False,
    settings: FrontendFlags = None,
    logs: LogFlags = None,
) -> None:
    """Run the HTTP frontend: OpenAI's API, the metrics and the web page.

    Parameters
    ----------
    insecure
        Listen beyond this machine without an API key.
    """
    from tokenloom.frontend.http.process import run_frontend

    settings = settings or FrontendConfig()
    if config:
        # A --key may be a client's, which the file would refuse, and an --api-key is its own.
        file = file_reader(
            config, replace(settings, api_key=()), logs, router=router, insecure=insecure
        )()
        has_keys = file.frontend.tenant_keys or bool(file.rules.tenants or file.rules.api_keys)
        settings = replace(file.frontend, api_key=settings.api_key, tenant_keys=has_keys)
        router, key = file.router_addresses, key or file.launch.key
        logs, insecure = file.logs, file.router.insecure
    set_up_logging("frontend", logs or LogConfig())
    settings.check(insecure)
    for address in router.split(","):
        check_address(address.strip())
    run_frontend(router, key, settings, insecure)


def worker(
    model: Model,
    *,
    connect: tuple[str, ...] = (HANDSHAKE_ADDRESS,),
    engine_index: Annotated[
        int | None, Parameter(validator=validators.Number(gte=0, lte=65_535))
    ] = None,
    drain_seconds: Annotated[float, Parameter(validator=validators.Number(gte=0))] = DRAIN_SECONDS,
    probe: ProbeFlag = None,
    key: ClusterKey = None,
    config: WorkerFlags = None,
    logs: LogFlags = None,
) -> None:
    """Run a worker, which joins each router whenever that is there.

    llama-server's flags, such as -m, -hf, -c, -np and -ngl, work too.

    Parameters
    ----------
    connect
        A router's --handshake address, or dns://NAME:PORT for every router of that name. May be
        repeated, or list several with commas.
    engine_index
        This worker's number on the wire. Default: a random one.
    drain_seconds
        How long it has, once told to stop, to finish requests that no other worker can take over.
    """
    set_up_logging("worker", logs)
    addresses, loaded_key = router_addresses(connect), load_cluster_key(key)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # before NumPy starts idle threads
    from tokenloom.models.resolve import resolve_model
    from tokenloom.worker.process import Worker

    config = config or WorkerConfig()
    config.check_exposure(bool(loaded_key), addresses)
    path = resolve_model(model, with_projector=not config.mmproj)
    loaded = Worker(path, config, engine_index, loaded_key)
    if probe:
        from tokenloom.runtime.probe import serve_probe, verdict

        routes = {
            "/health": lambda: verdict(not (fault := loaded.fault), fault or ""),
            "/ready": lambda: verdict(loaded.is_serving, "it takes no requests"),
        }
        serve_probe(probe, routes)
    loaded.run(addresses, drain_seconds)


def detokenizer(
    *, router: str = ROUTER_ADDRESS, key: ClusterKey = None, logs: LogFlags = None
) -> None:
    """Run a detokenizer.

    Parameters
    ----------
    router
        The router's --listen address.
    """
    from tokenloom.router.detokenizer.process import run_detokenizer

    set_up_logging("detokenizer", logs)
    check_address(router)
    run_detokenizer(router, load_cluster_key(key))
