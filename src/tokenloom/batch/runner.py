"""Running jobs on a cluster, enough at a time to keep it full."""

import asyncio
from collections.abc import Callable, Iterator

from tokenloom import Overloaded, RequestFailed, RouterClient, RouterUnavailable, TokenloomError
from tokenloom.batch.answers import Reply
from tokenloom.batch.jobs import Job
from tokenloom.frontend.api.caller import Caller, new_request_id
from tokenloom.frontend.routes import CHAT, MODEL_ROUTES, ModelRoute
from tokenloom.protocol.errors import InvalidRequest

Report = Callable[[Job, int, str, Reply], None]  # with the status, the request's id and the body

_REQUESTS_PER_SLOT = 2
_AT_ONCE = (64, 4096)
_MOST_REFUSALS = 100


async def run_jobs(
    client: RouterClient, jobs: list[Job], concurrency: int | None, report: Report
) -> list[str]:
    """Runs the jobs, and returns the parts of their requests that were ignored.

    Raises if the cluster is gone, since every other job would fail as well.
    """
    ignored: dict[str, None] = {}
    slots = sum(worker.max_seqs for worker in (await client.status()).workers)
    at_once = concurrency or min(max(_REQUESTS_PER_SLOT * slots, _AT_ONCE[0]), _AT_ONCE[1])
    waiting = iter(sorted(jobs, key=lambda job: job.packed))
    tasks = [asyncio.create_task(_work(client, waiting, report, ignored)) for _ in jobs[:at_once]]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
    return list(ignored)


async def _work(
    client: RouterClient, waiting: Iterator[Job], report: Report, ignored: dict[str, None]
) -> None:
    for job in waiting:
        route = MODEL_ROUTES.get(job.url, MODEL_ROUTES[CHAT])  # a line with a fault may have none
        caller = Caller(client, new_request_id(), ignored=ignored)
        caller.is_llama_servers = route.api.is_llama_servers
        try:
            status, body = 200, await _answer(route, caller, job)
        except RouterUnavailable:
            raise
        except TokenloomError as error:
            if isinstance(error, RequestFailed) and not (await client.status()).ready:
                raise
            status, body = route.describe_error(error)
        report(job, status, caller.request_id, body)


async def _answer(route: ModelRoute, caller: Caller, job: Job) -> Reply:
    if job.fault:
        raise job.fault
    refusals = 0
    while True:
        request = await route.read(caller, job.body)
        if request.is_streamed:
            raise InvalidRequest('a batch cannot stream; leave "stream" out')
        try:
            reply: Reply = await request.whole()
            return reply
        except Overloaded as error:
            if (refusals := refusals + 1) > _MOST_REFUSALS:
                raise
            await asyncio.sleep(error.retry_after)
