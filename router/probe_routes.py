"""A router's --probe. Each answer takes a round trip through its socket and its loop."""

from tokenloom import BlockingRouterClient, ClusterStatus, RouterUnavailable
from tokenloom.runtime import metrics
from tokenloom.runtime.probe import Answer, Routes, verdict


def probe_routes(client: BlockingRouterClient, owns_detokenizer: bool) -> Routes:
    """Returns a router's /health, /ready and /metrics, which ask it through `client`."""

    def ask() -> ClusterStatus | None:
        try:
            return client.status()
        except RouterUnavailable:
            return None

    def health() -> Answer:
        status = ask()
        if status and owns_detokenizer:
            return verdict(status.detokenizers > 0, "its detokenizer does not answer")
        return verdict(status is not None, "the router does not answer")

    def ready() -> Answer:
        status = ask()
        return verdict(status is not None and status.ready, "no model can be served")

    return {"/health": health, "/ready": ready, "/metrics": lambda: (True, metrics.render(ask()))}
