"""What llama.cpp was built for, and the GPUs that it finds here and behind RPC servers."""

import os
from concurrent.futures import Future
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint32, c_void_p
from functools import cache
from threading import Thread
from typing import Any, NamedTuple

import llama_cpp

from tokenloom.models.llama.binding import REINSTALL
from tokenloom.models.llama.library import c_function, take_error
from tokenloom.protocol.errors import StartupError
from tokenloom.worker.config import WorkerConfig

_DISCRETE, _INTEGRATED = 1, 2
_RPC_PATIENCE_SECONDS = 20

_count = c_function("ggml_backend_dev_count", c_size_t)
_device = c_function("ggml_backend_dev_get", c_void_p, c_size_t)
_type = c_function("ggml_backend_dev_type", c_int, c_void_p)
_name = c_function("ggml_backend_dev_name", c_char_p, c_void_p)
_description = c_function("ggml_backend_dev_description", c_char_p, c_void_p)
_memory = c_function("ggml_backend_dev_memory", None, c_void_p, *[POINTER(c_size_t)] * 2)
_backend_of = c_function("ggml_backend_dev_backend_reg", c_void_p, c_void_p)
_backend_count = c_function("ggml_backend_reg_count", c_size_t)
_backend = c_function("ggml_backend_reg_get", c_void_p, c_size_t)
_backend_name = c_function("ggml_backend_reg_name", c_char_p, c_void_p)
_backend_size = c_function("ggml_backend_reg_dev_count", c_size_t, c_void_p)
_backend_device = c_function("ggml_backend_reg_dev_get", c_void_p, c_void_p, c_size_t)


class DeviceMemory(NamedTuple):
    """A device's free and total memory, in bytes."""

    free: int
    total: int


class Gpu(NamedTuple):
    """A device that llama.cpp can put layers on."""

    name: str  # as `--device` spells it: ggml's name, or an RPC server's HOST:PORT
    description: str
    backend: str
    is_unified: bool = False  # its memory is the host's
    handle: int = 0

    def __str__(self) -> str:
        return f"{self.name} {self.description}".strip()

    @property
    def is_remote(self) -> bool:
        """Whether the device is behind an RPC server."""
        return self.backend == "RPC"

    @property
    def is_dedicated(self) -> bool:
        """Whether its memory is there for us to fill. An RPC server may be lending plain RAM."""
        return not (self.is_unified or self.is_remote)

    def memory(self) -> DeviceMemory:
        """Asks the device for its free and total memory.

        Asking makes this process hold some of a CUDA card's memory.
        """
        return device_memory(self.handle)


def backends() -> list[str]:
    """Returns the names of the back ends that ggml has registered, such as CPU, CUDA and RPC."""
    return [_backend_name(_backend(number)).decode() for number in range(_backend_count())]


def cpu_features() -> str:
    """Returns llama.cpp's one-line summary of the features that it was built with."""
    return str(llama_cpp.llama_print_system_info().decode().strip(" |"))


def device_memory(handle: int) -> DeviceMemory:
    """Asks the ggml device with this handle for its free and total memory."""
    free, total = c_size_t(), c_size_t()
    _memory(handle, byref(free), byref(total))
    return DeviceMemory(free.value, total.value)


def find_gpus(config: WorkerConfig | None = None) -> list[Gpu]:
    """Returns the GPUs that `--rpc` and `--device` allow, in llama.cpp's order.

    No other is touched.
    """
    config = config or WorkerConfig()
    local = [_describe(d) for d in map(_device, range(_count())) if _is_gpu(d)]
    if not config.device_names:
        # Discrete GPUs displace integrated ones, and a second back end shows the same cards again.
        best = [gpu for gpu in local if not gpu.is_unified] or local
        remote = [gpu for endpoint in config.rpc_endpoints for gpu in _connect(endpoint)]
        return remote + [gpu for gpu in best if gpu.backend == best[0].backend]
    gpus = []
    for name in config.device_names:
        if name in config.rpc_endpoints:
            gpus += _connect(name)
        elif found := [gpu for gpu in local if gpu.name.lower() == name.lower()]:
            gpus += found
        elif name.lower() != "none":
            known = ", ".join([*config.rpc_endpoints, *(gpu.name for gpu in local), "none"])
            raise StartupError(f"--device names {name!r}; choose from {known}")
    return gpus


def rpc_function(name: str, result: Any, *arguments: Any) -> Any:
    """Returns a function of llama.cpp's RPC back end, or raises `StartupError` without one."""
    if "RPC" not in backends():
        raise StartupError(
            "llama.cpp was built without its RPC back end; in a clone run `make setup`, and "
            f'otherwise `CMAKE_ARGS="-DGGML_RPC=ON" {REINSTALL}`, with your GPU\'s option too'
        )
    return c_function(f"ggml_backend_rpc_{name}", result, *arguments)


def _is_gpu(device: int) -> bool:
    return _type(device) in (_DISCRETE, _INTEGRATED)


def _describe(device: int) -> Gpu:
    backend = _backend_name(_backend_of(device)).decode()
    is_unified = _type(device) == _INTEGRATED or backend == "MTL"  # Metal calls its GPUs discrete
    return Gpu(_name(device).decode(), _description(device).decode(), backend, is_unified, device)


@cache
def _connect(endpoint: str) -> list[Gpu]:
    """Connects to an RPC server for the life of the process, and returns its devices."""
    open_backend = rpc_function("init", c_void_p, c_char_p, c_uint32)
    add_server = rpc_function("add_server", c_void_p, c_char_p)
    # With `--split-mode tensor`, a server would otherwise listen for its peers on every address.
    os.environ.setdefault("GGML_RPC_NO_COMM", "1")
    os.environ.setdefault("GGML_NO_BACKTRACE", "1")  # ggml aborts on a lost server, and runs gdb
    answer = Future[list[int]]()

    def connect() -> None:
        # A back end that is never freed holds the connection, which each call would make anew.
        server = add_server(endpoint.encode()) if open_backend(endpoint.encode(), 0) else None
        count = _backend_size(server) if server else 0
        answer.set_result([_backend_device(server, number) for number in range(count)])

    Thread(target=connect, daemon=True).start()  # ggml would wait for ever
    try:
        devices = answer.result(_RPC_PATIENCE_SECONDS)
    except TimeoutError:
        raise StartupError(
            f"--rpc {endpoint} does not answer within {_RPC_PATIENCE_SECONDS} seconds; check the "
            "address, and note that llama.cpp's own rpc-server takes one worker at a time"
        ) from None
    if not devices:
        raise StartupError(
            f"no RPC server of this release answers at {endpoint} ({take_error()}); start "
            f"`tokenloom rpc-server --listen {endpoint}` there, or correct --rpc"
        )
    return [Gpu(endpoint, "", "RPC", handle=device) for device in devices]
