"""Flags that several commands have."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from tokenloom.frontend.http.config import FrontendConfig
from tokenloom.protocol.transport.addresses import DNS_SCHEME, check_address
from tokenloom.router.config import RouterConfig
from tokenloom.runtime.logs import LogConfig
from tokenloom.worker.config import WorkerConfig

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Model = Annotated[
    str, Parameter(help="A GGUF file, a safetensors folder, or a Hugging Face repo[:quant].")
]
ClusterKey = Annotated[Path | None, Parameter(help="The cluster.key from `tokenloom keygen`.")]
ConfigFlag = Annotated[
    Path | None, Parameter(help="A cluster file, in TOML. Flags and variables override it.")
]
RouterFlags = Annotated[RouterConfig | None, Parameter(name="*")]
FrontendFlags = Annotated[FrontendConfig | None, Parameter(name="*")]
ProbeFlag = Annotated[
    str | None, Parameter(help="A HOST:PORT at which to answer HTTP health checks.")
]
WorkerFlags = Annotated[WorkerConfig | None, Parameter(name="*")]
RouterFlag = Annotated[str, Parameter(help="A router's --listen address, or several with commas.")]
KeyFlag = Annotated[Path | None, Parameter(help="A key from `tokenloom keygen`.")]
PrefillWorkers = Annotated[
    int,
    Parameter(
        validator=validators.Number(gte=0, lte=255),
        help="How many of the workers get --role prefill. The others then get --role decode.",
    ),
]
TotalMemory = Annotated[
    int | None,
    Parameter(
        help="With --config, the host memory for all workers together. Default: what is free.",
        validator=validators.Number(gte=1),
    ),
]
Switch = Annotated[bool, Parameter(negative=())]
LogFlags = Annotated[LogConfig | None, Parameter(name="*")]
ModelName = Annotated[
    str | None,
    Parameter(name=("--model", "--name"), help="The model's name, if the cluster has several."),
]


def router_addresses(connect: tuple[str, ...]) -> list[str]:
    """Returns the distinct addresses in the `--connect` values, split at commas and checked."""
    addresses = list(dict.fromkeys(part.strip() for each in connect for part in each.split(",")))
    for address in addresses:
        check_address(address.replace(DNS_SCHEME, "tcp://", 1))
    return addresses
