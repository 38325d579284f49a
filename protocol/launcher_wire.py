"""Between a router and the launcher that starts and stops the workers of a cluster file.

Each message has its sender's whole state, so none that is lost or repeated does any harm. These
arrays grow only by appending fields with defaults.
"""

from msgspec import Struct

from tokenloom.protocol.client_wire import Message
from tokenloom.protocol.tasks import ModelTask


class ModelReport(Struct, array_like=True):
    """What the launcher knows of a model."""

    is_loading: bool = False
    has_failed: bool = False  # so that its calls are not to wait
    problem: str = ""  # of its latest load
    task: ModelTask = "generate"
    takes_images: bool = False
    path: str = ""  # of its file, if that is on the router's machine


class Orders(Message):
    """Makes its sender the router's launcher. `Demand` answers."""

    models: dict[str, ModelReport]
    leaving: list[str]  # the workers that are to be drained, by name
    reloads: int = 0  # that it has applied; at a new number, the router reads its rules again
    tickets: tuple[str, ...] = ()  # of those who asked for the latest reload, applied or not
    reload_problem: str = ""  # why it refused the latest


class ModelDemand(Struct, array_like=True):
    """How much a model is wanted."""

    open_calls: int = 0
    idle_seconds: float = 0.0


class Demand(Message):
    """Tells the launcher what is wanted. It also comes unasked, when there is something to do."""

    models: dict[str, ModelDemand]
    workers: dict[str, bool]  # by name: whether it works, and is not set aside
    ticket: str = ""  # of a reload that somebody waits for
