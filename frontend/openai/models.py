"""`/v1/models`, with the fields that Anthropic's and llama-server's clients read too."""

import time
from collections.abc import Mapping

from tokenloom import ModelStatus, UnknownModel
from tokenloom.frontend.api.bodies import Json
from tokenloom.frontend.api.caller import Caller

_STARTED = int(time.time())


async def list_models(caller: Caller, _: Mapping[str, str]) -> Json:
    """Lists the models that have workers or will get them, each followed by its adapters."""
    cards = [card for model in await _served(caller) for card in _cards(model)]
    return {"object": "list", "data": cards, "has_more": False}


async def retrieve_model(caller: Caller, query: Mapping[str, str]) -> Json:
    """Describes the model that a name or an alias stands for."""
    name, models = query["name"], await _served(caller)
    served = {card["id"]: card for model in models for card in _cards(model)}
    if name not in served and any(model.aliases for model in models):
        # Describing a cold model would load it.
        cold = (each.name for each in models if name in each.aliases and not each.workers)
        name = next(cold, "") or (await caller.describe(name)).name
    if name not in served:
        raise UnknownModel.among(name, served)
    return served[name]


async def _served(caller: Caller) -> list[ModelStatus]:
    models = (await caller.status()).models
    return [each for each in models if each.workers or each.state in ("cold", "loading")]


def _cards(model: ModelStatus) -> list[Json]:
    card = {
        "id": model.name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "tokenloom",
        "aliases": model.aliases,
        "max_model_len": model.max_model_len,
        "sampling_defaults": model.sampling_defaults,
        "type": "model",
        "display_name": model.name,
        "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(_STARTED)),
        "lifecycle": "active",
        "meta": {"n_ctx": model.max_model_len},
        "task": model.task,
        "state": model.state or "ready",
        "takes_images": model.takes_images,
    }
    names = [adapter.name for adapter in model.adapters if adapter.workers or not model.workers]
    adapted = {"parent": model.name, "aliases": ()}
    return [card, *(card | adapted | {"id": name, "display_name": name} for name in names)]
