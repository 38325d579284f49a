"""`/props`, `/slots` and `/lora-adapters`, which describe a model's workers as one server."""

from collections.abc import Mapping

from tokenloom import ClusterStatus, ModelStatus, WorkerStatus
from tokenloom.frontend.api.bodies import Json
from tokenloom.frontend.api.caller import Caller
from tokenloom.frontend.api.errors import ApiError
from tokenloom.frontend.api.options import as_llama_server_has
from tokenloom.frontend.llama_server.settings import generation_settings
from tokenloom.frontend.llama_server.tokens import describe_tokenizer
from tokenloom.frontend.openai.choices import FINGERPRINT


async def props(caller: Caller, query: Mapping[str, str]) -> Json:
    """Answers `/props`."""
    model = await caller.describe(query.get("model"))
    workers = _workers_of(await caller.status(), model.name)
    defaults = generation_settings(as_llama_server_has({}, model))
    return {
        "default_generation_settings": {"params": defaults, "n_ctx": model.max_model_len},
        "total_slots": sum(worker.max_seqs for worker in workers),
        "model_alias": model.name,
        "model_path": model.name,  # its workers' paths are their own
        "modalities": {"vision": model.takes_images, "video": False, "audio": False},
        "endpoint_slots": True,
        "endpoint_props": False,
        "endpoint_metrics": True,
        **{name: text or "" for name, text in describe_tokenizer(model).items()},
        "build_info": FINGERPRINT,
        "is_sleeping": False,
    }


async def slots(caller: Caller, query: Mapping[str, str]) -> list[Json]:
    """Answers `/slots`, with an entry for each request that a worker can run at once."""
    name = query.get("model") and (await caller.describe(query["model"])).name
    entries: list[Json] = []
    for worker in _workers_of(await caller.status(), name):
        busy = max(worker.requests, worker.running)  # this router's, or all routers'
        entries += [
            {
                "id": len(entries) + number,
                "n_ctx": worker.max_model_len,
                "is_processing": number < busy,
                "worker": worker.name,
            }
            for number in range(worker.max_seqs)
        ]
    if query.get("fail_on_no_slot") and all(entry["is_processing"] for entry in entries):
        raise ApiError(503, "unavailable", "no slot is free; a request would wait for one")
    return entries


async def adapters(caller: Caller, query: Mapping[str, str]) -> list[Json]:
    """Answers `/lora-adapters`. A worker's paths are its own, so `path` is the adapter's name."""
    name = (await caller.describe(query.get("model"))).name
    return [
        {"id": number, "name": each.name, "path": each.name, "scale": each.default_scale}
        for model in _models_named(await caller.status(), name)
        for number, each in enumerate(model.adapters)
    ]


def _workers_of(status: ClusterStatus, name: str | None) -> list[WorkerStatus]:
    models = {model.name for model in _models_named(status, name)}
    return [worker for worker in status.workers if worker.model in models]


def _models_named(status: ClusterStatus, name: str | None) -> list[ModelStatus]:
    """Returns the model with this name or else with such an adapter, or without a name, all."""
    named = [model for model in status.models if not name or model.name == name]
    return named or [m for m in status.models if any(each.name == name for each in m.adapters)]
