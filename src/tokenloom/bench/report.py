"""Results as a Markdown table, as JSON and as a plot."""

from pathlib import Path
from statistics import median

import msgspec
import numpy as np

from tokenloom.bench.contenders import STOCK_KERNELS
from tokenloom.bench.race import Entry, Result
from tokenloom.bench.rounds import Round

FORMAT_VERSION = 1
HEADER = (
    "| workload | server | tokens/s | our ratio (quartiles) | first token p50 / p99 ms "
    "| between tokens p50 / p99 / max ms | prefilled / distinct | peak MB | notes |\n"
    + "|---" * 9
    + "|"
)


def table_rows(result: Result) -> str:
    """Returns a workload's Markdown rows under `HEADER`: ours, the baselines and the best peer."""
    ours, rows = result.best("ours"), []
    baselines = [entry for entry in result.entries if entry.role == "baseline"]
    for entry in filter(None, (ours, *baselines, result.best("peer"))):
        rounds = entry.rounds
        ratio = ""
        notes = _notes(entry)
        if ours and entry is not ours and result.kind == "pause":
            notes = notes or _compare_pauses(ours, entry)
        elif ours and entry is not ours and all(each.tokens for each in rounds):
            ratio = "{1:.2f} ({0:.2f} to {2:.2f})".format(*_ratios(ours, entry))
        if entry is ours and result.own_model:
            notes = notes or f"on {result.own_model}"
        elif ours and (entry.name == STOCK_KERNELS or result.own_model):
            memory = (
                f"our worker's memory is {_worker_bytes(ours) / _worker_bytes(entry):.2f} of it"
            )
            notes = f"{notes}; {memory}" if notes else memory
        distinct, peak = sum(each.distinct for each in rounds), max(r.peak_bytes for r in rounds)
        gaps = _milliseconds([gap for each in rounds for gap in each.gaps])
        cells = (
            *(result.workload, entry.name, f"{entry.speed:.1f}", ratio),
            _milliseconds([seconds for each in rounds for seconds in each.first_token_seconds]),
            gaps and f"{gaps} / {1000 * median(map(_worst_gap, rounds)):.0f}",
            f"{sum(each.prefilled for each in rounds) / distinct:.2f}" if distinct else "",
            f"{peak / 1e6:.0f}" if peak else "",
            notes,
        )
        rows.append(f"| {' | '.join(cells)} |")
    return "\n".join(rows)


def write_json(path: Path, setup: dict[str, str], results: list[Result]) -> None:
    """Saves the set-up and every round's measurements as one JSON object, with a format version."""
    path.write_bytes(msgspec.json.encode({"version": FORMAT_VERSION, **setup, "results": results}))


def write_plot(path: Path, results: list[Result]) -> None:
    """Saves a bar chart of our speed over the peer's, or with only one server, of its speed."""
    from matplotlib.figure import Figure

    pairs = [(r.workload, r.best("ours"), r.best("peer")) for r in results if r.kind != "pause"]
    bars = {
        name: _ratios(ours, peer)
        for name, ours, peer in pairs
        if ours and peer and not any(each.failures for each in peer.rounds)
    }
    figure = Figure(figsize=(7, 1 + 0.28 * len(pairs)), layout="constrained")
    axes = figure.subplots()
    axes.set_xlabel("tokens/s, as a ratio to llama-server (median and quartiles)")
    if bars:
        axes.axvline(1, color="black", linewidth=0.8)
    else:
        axes.set_xlabel("tokens/s")
        bars = {name: [entry.speed] * 3 for name, a, b in pairs if (entry := a or b)}
    low, middle, high = np.array(list(bars.values())).reshape(-1, 3).T
    colours = np.where(middle < 1, "#c8553d", "#3a7ca5")
    drawn = axes.barh(list(bars), middle, xerr=[middle - low, high - middle], color=colours)
    axes.bar_label(drawn, fmt="%.2f", padding=3)
    axes.invert_yaxis()
    axes.margins(x=0.1, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def _worst_gap(one: Round) -> float:
    return max(one.gaps, default=0)


def _worker_bytes(entry: Entry) -> int:
    return max(each.worker_bytes for each in entry.rounds)


def _ratios(ours: Entry, theirs: Entry) -> list[float]:
    """Returns the quartiles of our speed over theirs, taken by round so that drift cancels."""
    ratios = [a.speed / b.speed for a, b in zip(ours.rounds, theirs.rounds, strict=True)]
    return list(np.percentile(ratios, [25, 50, 75]))


def _compare_pauses(ours: Entry, theirs: Entry) -> str:
    pairs = list(zip(ours.rounds, theirs.rounds, strict=True))
    pause = median(_worst_gap(b) / _worst_gap(a) for a, b in pairs)
    prompt = median(sum(a.first_token_seconds) / sum(b.first_token_seconds) for a, b in pairs)
    return (
        f"our worst pause is 1/{pause:.1f} of this, and our prompt takes {prompt:.2f} of its time"
    )


def _milliseconds(seconds: list[float]) -> str:
    return "{:.0f} / {:.0f}".format(*1000 * np.percentile(seconds, [50, 99])) if seconds else ""


def _notes(entry: Entry) -> str:
    if failed := sum(len(each.failures) for each in entry.rounds):
        return f"{failed} of {failed + sum(each.finished for each in entry.rounds)} failed"
    return f"{entry.draft_acceptance:.0%} of drafts accepted" if entry.draft_acceptance else ""
