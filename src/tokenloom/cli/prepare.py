"""Commands that get files ready."""

import os
import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from tokenloom.cli.flags import DEFAULT_MODEL, Model
from tokenloom.protocol.transport.keys import generate_keys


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


def pull(model: Model = DEFAULT_MODEL, *, projector: bool = True) -> None:
    """Download and convert a model, and print the path of its GGUF file.

    Parameters
    ----------
    projector
        Download the projector for images too, if the model's repo has one.
    """
    from tokenloom.models.resolve import resolve_model

    sys.stdout.buffer.write(os.fsencode(resolve_model(model, projector).absolute()) + b"\n")
