"""What an engine that generates keeps for each router or gateway."""

from tokenloom.protocol.engine.outputs import BatchTokenIDOutSlim
from tokenloom.protocol.engine.reports import Prefilled
from tokenloom.worker.cache.events import Subscription
from tokenloom.worker.scheduling.request import Request


class Gateway:
    """One router's or gateway's requests, and what it has yet to be told."""

    def __init__(self, subscription: Subscription | None) -> None:
        self.subscription = subscription  # None for one that takes no reports
        self.requests: dict[str, Request] = {}
        self.frame = BatchTokenIDOutSlim.empty()
        self.due: dict[Request, None] = {}  # running, with tokens for the next frame
        self.is_urgent = False
        self.is_closing = False  # so that it is to start nothing new here
        self.reported: object = None  # what its last report said of our room and our pace
        self.watched: dict[Request, int] = {}  # for their progress, with the last that it was told
        self.handing_over: list[str] = []  # requests whose last tokens are in `frame`
        self.handed_over: list[str] = []  # for the next report, since those have gone
        self.warmed: list[int] = []

    def take_progress(self) -> list[Prefilled]:
        """Returns the watched prompts that have got further than it has been told."""
        rows = []
        for request, told in list(self.watched.items()):
            done = min(request.computed, request.prompt_length)
            if request.cached is not None and done > told and not request.is_fetching:
                rows.append(Prefilled(request.rid, min(request.cached, done), done))
                self.watched[request] = done
                if done == request.prompt_length:
                    del self.watched[request]
        return rows
