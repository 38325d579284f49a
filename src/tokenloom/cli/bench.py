"""`tokenloom bench`."""

import os
import secrets
from fnmatch import fnmatchcase
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from tokenloom.cli.flags import DEFAULT_MODEL, Model
from tokenloom.protocol.errors import StartupError
from tokenloom.runtime.hardware import usable_cores

Positive = Parameter(validator=validators.Number(gte=1))
Verbatim = Annotated[tuple[str, ...], Parameter(allow_leading_hyphen=True)]


def bench(
    *workloads: str,
    model: Model = DEFAULT_MODEL,
    llama_server: Path | None = None,
    against_router: str | None = None,
    against_url: tuple[str, ...] = (),
    streams: Annotated[tuple[int, ...], Positive, Parameter(consume_multiple=True)] = (1, 8, 32),
    rounds: Annotated[int | None, Positive] = None,
    threads: Annotated[int | None, Positive] = None,
    draft: str | None = None,
    flag: Verbatim = (),
    peer_flag: Verbatim = (),
    baselines: bool = True,
    seed: int | None = None,
    json: Path | None = None,
    plot: Path | None = None,
) -> None:
    """Time seeded workloads on tokenloom and llama-server, in alternating rounds.

    Parameters
    ----------
    workloads
        Names or patterns, such as prefix or 'greedy-*'. Default: all. The chats-sliding and
        chats-hybrid workloads write their own random models, and leave running servers out.
    llama_server
        A llama-server binary to start as the peer.
    against_router
        Start nothing, and time the cluster at this address.
    against_url
        Start nothing, and time the llama-server at this URL. May be repeated.
    streams
        The numbers of simultaneous requests.
    rounds
        Default: 5 for the short workloads and 3 for the long.
    threads
        CPU threads for each side.
    draft
        In the copy and free workloads, use this draft model instead of n-grams.
    flag
        Another flag for `tokenloom serve`. May be repeated.
    peer_flag
        Another flag for llama-server. May be repeated.
    baselines
        Also time our cluster on stock kernels, and a bare decoding loop.
    seed
        Default: 0, or against running servers a random one, which their caches have not seen.
    json
        Write every measurement to this file.
    plot
        Draw the ratios in this PNG or SVG file.
    """
    if not find_spec("aiohttp") or (plot and not find_spec("matplotlib")):
        raise StartupError('it needs the bench extra; in a clone, run `pip install ".[bench]"`')
    import asyncio

    from tokenloom.bench import report
    from tokenloom.bench.contenders import Lineup
    from tokenloom.bench.peer import server_features
    from tokenloom.bench.race import race
    from tokenloom.bench.workloads import catalogue
    from tokenloom.models.load_tokenizer import load_tokenizer
    from tokenloom.models.resolve import resolve_model, resolve_tokenizer
    from tokenloom.worker.kernels.selection import load_kernels
    from tokenloom.worker.llama.devices import cpu_features

    known = catalogue(streams)
    for pattern in workloads:
        matches = [each for each in known if fnmatchcase(each.name, pattern)]
        if not matches:
            names = ", ".join(each.name for each in known)
            raise StartupError(f"no workload matches {pattern!r}; there are {names}")
        if (against_router or against_url) and all(each.shape for each in matches):
            raise StartupError(
                f"{pattern} starts servers on a model of its own; "
                "leave out --against-router and --against-url"
            )
    for path in filter(None, (json, plot)):
        if not os.access(path.parent, os.W_OK) or path.is_dir():
            raise StartupError(f"cannot write {path}; choose a file in a folder that exists")
    if plot and plot.suffix not in (".png", ".svg"):
        raise StartupError("--plot takes a .png or .svg file")
    lineup = Lineup(
        model=resolve_model(model),
        threads=threads or usable_cores(),
        draft=resolve_model(draft) if draft else None,
        flags=flag,
        llama_server=llama_server and llama_server.absolute(),
        peer_flags=peer_flag,
        router=against_router,
        urls=against_url,
        baselines=baselines,
    )
    if seed is None:
        seed = 0 if lineup.starts_servers else secrets.randbelow(1 << 30)
    setup = {"model": lineup.model.name, "threads": str(lineup.threads), "seed": str(seed)}
    if lineup.starts_servers:
        setup["tokenloom"] = cpu_features()
        setup["kernels"] = load_kernels().name
    if lineup.llama_server:
        setup["llama-server"] = server_features(lineup.llama_server)
    print(*(f"{name}: {value}" for name, value in setup.items()), "", report.HEADER, sep="\n")
    os.environ.setdefault("TOKENLOOM_LOG_LEVEL", "warning")  # for the servers
    tokenizer, results = load_tokenizer(resolve_tokenizer(str(lineup.model))), []
    for workload in [each for each in known if lineup.starts_servers or not each.shape]:
        if any(fnmatchcase(workload.name, pattern) for pattern in workloads or "*"):
            count = rounds or workload.rounds
            running = race(
                lineup, workload, lambda text: tokenizer.encode(text, False), count, seed
            )
            results.append(asyncio.run(running))
            print(report.table_rows(results[-1]), flush=True)
            if json:
                report.write_json(json, setup, results)
    if plot:
        report.write_plot(plot, results)
