"""Where a router gets its rules: when it starts, and again at each reload."""

import os
from collections.abc import Callable
from pathlib import Path

from tokenloom.launch.cluster_file.contents import ClusterFile, check_same_pair
from tokenloom.protocol.codec import Decoder
from tokenloom.protocol.errors import StartupError
from tokenloom.protocol.rules import Rules
from tokenloom.protocol.transport.keys import Key, load_cluster_key

# Names the file in which `serve` leaves its router's rules. A router that restarts must not read
# the cluster file itself, which may have been edited and not reloaded.
RULES_VARIABLE = "_TOKENLOOM_RULES"


def rules_of_file(first: ClusterFile, read: Callable[[], ClusterFile]) -> Callable[[], Rules]:
    """Returns what reads the rules of a router that was started with the file `first`."""

    def read_rules() -> Rules:
        file = read()
        file.check_reloadable(first, "router", "logs")
        return file.rules

    return read_rules


def rules_without_file(path: Path | None, first: Key | None) -> Callable[[], Rules]:
    """Returns what reads the rules that `serve` leaves, or else only the clients in the key."""

    def read_rules() -> Rules:
        if left := os.environ.get(RULES_VARIABLE):
            try:
                return Decoder[Rules](Rules)(Path(left).read_bytes())
            except OSError as error:
                raise StartupError(f"cannot read {left}: {error.strerror}") from None
        key = load_cluster_key(path)
        check_same_pair(key, first)
        return Rules(clients=key.clients if key else None)

    return read_rules
