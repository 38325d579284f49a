"""Flags that several commands have."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from tokenloom.logs import LogConfig

RouterFlag = Annotated[str, Parameter(help="A router's --listen address, or several with commas.")]
KeyFlag = Annotated[Path | None, Parameter(help="A key from `tokenloom keygen`.")]
Switch = Annotated[bool, Parameter(negative=())]
LogFlags = Annotated[LogConfig | None, Parameter(name="*")]
ModelName = Annotated[
    str | None,
    Parameter(name=("--model", "--name"), help="The model's name, if the cluster has several."),
]
