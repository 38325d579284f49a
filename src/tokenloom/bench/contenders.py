"""Who runs each workload, and with which flags."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from tokenloom.bench.ours import Cluster, ClusterOverHttp
from tokenloom.bench.peer import LlamaServers
from tokenloom.bench.servers import Server, Settings
from tokenloom.bench.workloads import Workload
from tokenloom.models.llama.header import list_tensors
from tokenloom.worker.kernels.extension import WEIGHT_TYPES
from tokenloom.worker.kernels.graph import F32

Role = Literal["ours", "baseline", "peer"]

STOCK_KERNELS = "tokenloom, stock kernels"

_NEVER_REPACKED = {WEIGHT_TYPES[name] for name in ("F16", "BF16", "Q8_0")} | {F32}
_UNIFIED, _PER_SLOT = "--kv-unified", "--no-kv-unified"
_PEER_NGRAMS = {
    "ngram-simple": ["--spec-type=ngram-simple"],
    "ngram-simple 3/15": [
        *("--spec-type=ngram-simple", "--spec-ngram-simple-size-n=3"),
        "--spec-ngram-simple-size-m=15",
    ],
    "ngram-mod": ["--spec-type=ngram-mod"],
}


class Contender(NamedTuple):
    """A server to be timed: its name in the report, its role, and how to start or reach it."""

    name: str
    role: Role
    start: Callable[[], AbstractAsyncContextManager[Server]]


@dataclass(frozen=True, kw_only=True)
class Lineup:
    """The options of a benchmark, which decide the servers that are compared and their flags."""

    model: Path
    threads: int
    draft: Path | None = None
    flags: tuple[str, ...] = ()
    llama_server: Path | None = None
    peer_flags: tuple[str, ...] = ()
    router: str | None = None
    urls: tuple[str, ...] = ()
    baselines: bool = True  # our cluster on stock kernels, and bare decoding

    @property
    def starts_servers(self) -> bool:
        """Whether the benchmark starts its own servers, instead of timing running ones."""
        return not (self.router or self.urls)

    def settings(self, workload: Workload) -> Settings:
        """Returns the servers' sizes for a workload, dividing the threads among its workers."""
        threads = max(1, self.threads // workload.workers)
        return Settings(self.model, threads, workload.slots, workload.kv_tokens, workload.workers)

    def contenders(self, workload: Workload) -> list[Contender]:
        """Returns our cluster, its baselines and the peers, or else the running servers given."""
        if self.starts_servers:
            return self._ours(workload) + self._peers(workload)
        running = [
            Contender("tokenloom", "ours", partial(Cluster.at, self.router or "")),
            Contender("llama-server", "peer", partial(LlamaServers.at, list(self.urls))),
        ]
        return [
            each for each, given in zip(running, (self.router, self.urls), strict=True) if given
        ]

    def _ours(self, workload: Workload) -> list[Contender]:
        def cluster(name: str, role: Role, settings: Settings, *flags: str) -> Contender:
            start = partial(ClusterOverHttp.start, settings, [*flags, *self.flags])
            return Contender(name, role, start)

        # A model that is given noise soon loops, which would hand n-gram drafts a false win.
        settings, off = self.settings(workload), "--speculate=off"
        on = f"--draft={self.draft}" if self.draft else "--speculate=ngram"
        usual = on if workload.kind == "speculation" else off
        ours = [cluster("tokenloom", "ours", settings, usual)]
        if workload.kind == "speculation":
            ours.append(cluster("tokenloom, speculation off", "baseline", settings, off))
        elif workload.kind == "http":
            start = partial(Cluster.start, settings, [off, *self.flags])
            ours.append(Contender("tokenloom, RouterClient", "baseline", start))
        elif workload.kind == "pressure":
            roomy = settings._replace(kv_tokens=4 * settings.kv_tokens)
            ours.append(cluster("tokenloom, unpressed", "baseline", roomy, off))
        if self.baselines and workload.kind != "http":
            ours.append(cluster(STOCK_KERNELS, "baseline", settings, usual, "--kernels=stock"))
        return ours

    def _peers(self, workload: Workload) -> list[Contender]:
        """Returns a contender for each set-up of llama-server that could be its best."""
        if self.llama_server is None:
            return []
        variants = {"unified KV": [_UNIFIED], "KV per slot": [_PER_SLOT]}
        if workload.kind == "pressure":  # a slot's share could not hold one request
            del variants["KV per slot"]
        elif workload.kind == "speculation" and self.draft:
            drafting = [_UNIFIED, "--spec-type=draft-simple", f"--spec-draft-model={self.draft}"]
            variants = {f"draft of {n}": [*drafting, f"--spec-draft-n-max={n}"] for n in (2, 5)}
        elif workload.kind == "speculation":
            variants = {name: [_UNIFIED, *flags] for name, flags in _PEER_NGRAMS.items()}
        if any(tensor.type not in _NEVER_REPACKED for tensor in list_tensors(self.model)):
            # Its repacked weights are better at few rows, and the others at many.
            variants |= {f"{name}, no repack": [*f, "--no-repack"] for name, f in variants.items()}
        # Where nothing is shared, saving prompts to host memory would only slow it down.
        common = [] if workload.kind == "shared" else ["--cache-ram=0"]
        start = partial(LlamaServers.start, self.llama_server, self.settings(workload))
        return [
            Contender(
                f"llama-server, {name}",
                "peer",
                partial(start, _spaced([*common, *flags, *self.peer_flags])),
            )
            for name, flags in variants.items()
        ]


def _spaced(flags: list[str]) -> list[str]:
    """Splits each `--name=value` in two, because llama-server does not take that form."""
    return [part for flag in flags for part in flag.split("=", 1)]
