"""`tokenloom batch`."""

import asyncio
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter, validators

from tokenloom import RouterClient, TokenloomError
from tokenloom.cli.ask import printable
from tokenloom.cli.flags import KeyFlag, ModelName, RouterFlag, Switch
from tokenloom.protocol.limits import MAX_OPEN_REQUESTS, ROUTER_ADDRESS

Concurrency = Annotated[
    int | None, Parameter(validator=validators.Number(gte=1, lte=MAX_OPEN_REQUESTS))
]


def batch(
    file: Path,
    *,
    output: Annotated[Path | None, Parameter(name=("--output", "-o"))] = None,
    format: Literal["auto", "jsonl", "text"] = "auto",
    chat: Switch = False,
    model: ModelName = None,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    seed: int | None = None,
    concurrency: Concurrency = None,
    router: RouterFlag = ROUTER_ADDRESS,
    key: KeyFlag = None,
) -> None:
    """Run a file of requests. The same command again resumes it, and retries what failed.

    Parameters
    ----------
    file
        JSON Lines in OpenAI's batch format, or a prompt on each line.
    output
        Default: FILE with the ending .results.jsonl.
    format
        Whether the lines are JSON or plain prompts.
    chat
        Send each bare prompt as a user's message.
    max_new_tokens
        For lines that do not say. Default: 16 for a text prompt, as in OpenAI's API.
    temperature
        For lines that do not say. Default: 1.
    seed
        For lines that do not say.
    concurrency
        Lines under way at once. Default: twice the cluster's slots, and at least 64.
    """
    from rich import progress
    from rich.console import Console

    from tokenloom.batch.jobs import Job, read_jobs
    from tokenloom.batch.results import open_results
    from tokenloom.batch.runner import run_jobs

    flags = {"model": model, "max_tokens": max_new_tokens, "temperature": temperature, "seed": seed}
    jobs = read_jobs(file, format, chat, {k: v for k, v in flags.items() if v is not None})
    output = output or file.with_suffix(".results.jsonl")
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
    bar = progress.Progress(*columns, console=console, disable=not console.is_terminal)
    failed: list[int] = []

    def report(job: Job, status: int, request_id: str, body: dict[str, Any]) -> None:
        results.add(job, status, request_id, body)
        if error := body.get("error"):
            failed.append(job.line)
            console.print(f"line {job.line}: {printable(error['message'])}")
        bar.advance(task)

    async def run(left: list[Job]) -> None:
        async with RouterClient(router, key=key) as client:
            await run_jobs(client, left, concurrency, report)

    with open_results(output, jobs) as results, bar:
        task = bar.add_task("", total=len(jobs), completed=len(results.done))
        try:
            if left := [job for job in jobs if job.id not in results.done]:
                asyncio.run(run(left))
        except BaseException:
            console.print(f"stopped; the same command carries on from {printable(str(output))}")
            raise
        results.put_in_order()
    earlier = f", {len(results.done)} of them earlier" if results.done else ""
    print(f"{len(jobs) - len(failed)} of {len(jobs)} lines answered{earlier}: {output}")
    if failed:
        raise TokenloomError(
            f"{len(failed)} failed, from line {min(failed)} on; the same command tries those again"
        )
