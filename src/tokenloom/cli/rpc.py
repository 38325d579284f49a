"""`tokenloom rpc-server`."""

import logging
from typing import Annotated

from cyclopts import Parameter, validators

from tokenloom.cli.flags import LogFlags, Switch
from tokenloom.protocol.errors import StartupError
from tokenloom.protocol.transport.addresses import is_host_and_port, is_local, listen_on
from tokenloom.runtime.hardware import decoding_threads
from tokenloom.runtime.logs import set_up_logging

log = logging.getLogger(__name__)

_MOST_MEGABYTES = 1 << 30


def rpc_server(
    *,
    listen: str = "127.0.0.1:50052",
    device: str | None = None,
    memory_mb: Annotated[
        int | None, Parameter(validator=validators.Number(gte=1, lte=_MOST_MEGABYTES))
    ] = None,
    threads: Annotated[int | None, Parameter(validator=validators.Number(gte=1, lte=512))] = None,
    insecure: Switch = False,
    logs: LogFlags = None,
) -> None:
    """Lend one of this machine's devices to workers that name it with --rpc.

    Parameters
    ----------
    listen
        The HOST:PORT to listen on.
    device
        Such as CUDA1, or CPU. Default: the first GPU, or else the CPU.
    memory_mb
        Tell workers that the device has no more memory than this.
    threads
        CPU threads. Default: the physical cores.
    insecure
        Listen beyond this machine. Whoever can connect can then run code on it.
    """
    set_up_logging("rpc-server", logs)
    listen = listen.removeprefix("tcp://")
    if not is_host_and_port(listen) or listen.count(":") > 1:
        raise StartupError(f"--listen takes HOST:PORT, and no IPv6 address, not {listen!r}")
    if not (insecure or is_local(f"tcp://{listen}")):
        raise StartupError(
            f"{listen} is open beyond this machine, and the RPC protocol has no authentication; "
            "listen on 127.0.0.1 behind a tunnel, or add --insecure on a network that you trust"
        )
    from tokenloom.launch.rpc_server import run_rpc_server
    from tokenloom.worker.llama.rpc_device import choose_device

    chosen, (host, _, port) = choose_device(device), listen.rpartition(":")
    most_bytes = (memory_mb or _MOST_MEGABYTES) << 20
    with listen_on(host, int(port), "--listen") as listener:
        log.info("serving %s at %s", chosen, listen)
        run_rpc_server(listener, chosen.name, threads or decoding_threads(), most_bytes)
