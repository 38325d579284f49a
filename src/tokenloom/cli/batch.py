"""`tokenloom batch`."""

import asyncio
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter, validators

from tokenloom import RouterClient, TokenloomError
from tokenloom.cli.flags import KeyFlag, ModelName, RouterFlag, Switch
from tokenloom.cli.terminal import printable
from tokenloom.protocol.limits import MAX_OPEN_REQUESTS, ROUTER_ADDRESS

Concurrency = Annotated[
    int | None, Parameter(validator=validators.Number(gte=1, lte=MAX_OPEN_REQUESTS))
]


def batch(
    file: Path,
    *,
    output: Annotated[Path | None, Parameter(name=("--output", "-o"))] = None,
    format: Literal["auto", "csv", "jsonl", "text"] = "auto",
    prompt_column: str | None = None,
    chat: Switch = False,
    embed: Switch = False,
    truncate: Switch = False,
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
        CSV or TSV with a header, JSON, OpenAI's batch lines, or a prompt on each line.
    output
        A .csv or .tsv is a spreadsheet, with a .results.jsonl beside it to resume from.
        Default: FILE with the ending .results.jsonl, and .results.csv too for a table.
    format
        Whether the file is a table with any delimiter, JSON in any layout, or plain prompts.
    prompt_column
        The column, or the JSON field, that holds the prompts. Default: prompt.
    chat
        Send each bare prompt as a user's message.
    embed
        Make an embedding of each bare prompt, instead of an answer.
    truncate
        Cut a text that is too long to embed or rerank, instead of failing its row.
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

    from tokenloom.batch.answers import Reply, error_of
    from tokenloom.batch.jobs import Job, read_jobs
    from tokenloom.batch.results import open_results
    from tokenloom.batch.runner import run_jobs
    from tokenloom.batch.sheets import Sheet, is_sheet, journal_of

    if chat and embed:
        raise TokenloomError("give --chat or --embed, not both")
    flags = {"model": model, "max_tokens": max_new_tokens, "temperature": temperature, "seed": seed}
    defaults = {name: value for name, value in flags.items() if value is not None}
    defaults |= {"truncate": True} if truncate else {}
    sheet_path = output if output and is_sheet(output) else None
    given = read_jobs(file, format, chat, defaults, prompt_column, bool(sheet_path), embed)
    if given.delimiter and not output:
        sheet_path = file.with_suffix(".results.tsv" if given.delimiter == "\t" else ".results.csv")
    jobs, sheet = given.jobs, sheet_path and Sheet(sheet_path, file, given)
    journal = journal_of(sheet.path) if sheet else output or file.with_suffix(".results.jsonl")
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
    bar = progress.Progress(*columns, console=console, disable=not console.is_terminal)
    failed: list[int] = []
    for note in given.notes:
        console.print(printable(note))

    def report(job: Job, status: int, request_id: str, body: Reply) -> None:
        results.add(job, status, request_id, body)
        if error := error_of(body):
            failed.append(job.line)
            console.print(f"{job.place}: {printable(error['message'])}")
        bar.advance(task)

    async def run(left: list[Job]) -> None:
        async with RouterClient(router, key=key) as client:
            if ignored := await run_jobs(client, left, concurrency, report):
                console.print(f"ignored in some requests: {', '.join(ignored)}")

    with open_results(journal, jobs) as results, bar:
        task = bar.add_task("", total=len(jobs), completed=len(results.done))
        try:
            if left := [job for job in jobs if job.id not in results.done]:
                asyncio.run(run(left))
        except BaseException:
            console.print(f"stopped; the same command carries on from {printable(str(journal))}")
            raise
        if sheet:
            sheet.write(results)
        results.put_in_order()
    earlier = f", {len(results.done)} of them earlier" if results.done else ""
    answered = f"{len(jobs) - len(failed)} of {len(jobs)} {'rows' if given.delimiter else 'lines'}"
    print(f"{answered} answered{earlier}: {sheet_path or journal}")
    if failed:
        raise TokenloomError(
            f"{len(failed)} failed, from line {min(failed)} on; the same command tries those again"
        )
