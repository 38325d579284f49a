"""Responses that are kept for later requests, with the conversation that led to each."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Raw, Struct

from tokenloom import InvalidRequest
from tokenloom.frontend.api.bodies import Json, memory_of_images, memory_when_parsed
from tokenloom.frontend.api.caller import Caller
from tokenloom.frontend.api.errors import ApiError
from tokenloom.protocol import limits

_WHY = (
    "it was not stored, has made way for newer ones, or is of another frontend or an earlier "
    "run; send the whole conversation as input"
)


class _Entry(Struct):
    response: Raw
    items: Raw  # its input and its output, after those of the responses before it


def save(caller: Caller, items: list[Json], response: Json) -> None:
    """Keeps a response, and each of its items under that item's own id."""
    if store := caller.store:
        entry = {"response": response, "items": items + response["output"]}
        for key, value in ((response["id"], entry), *((i["id"], i) for i in response["output"])):
            store.put(caller.owner, key, msgspec.json.encode(value))


class History:
    """A request's items, after those of its previous response and with its references read."""

    def __init__(self, caller: Caller, previous_id: str | None, given: list[Json]) -> None:
        self.extra_bytes = 0  # of memory, for what came from the store
        self._caller = caller
        self._size = self._images_bytes = 0
        self.items: list[Json] = []
        if previous_id:
            entry = _entry(caller, previous_id, 400, "previous_response_not_found")
            self.items = self._parse(bytes(entry.items))
        self.items += [self._resolve(item) for item in given]

    def _resolve(self, item: Json) -> Json:
        is_reference = item.get("type") == "item_reference" or item.keys() == {"id"}
        if not is_reference:
            return item
        key = str(item.get("id"))
        if key.startswith("resp_") or not (value := _get(self._caller, key)):
            raise ApiError(404, None, f"there is no item {key[:80]!r}: {_WHY}")
        return dict(self._parse(value))

    def _parse(self, value: bytes) -> Any:
        self._size += len(value)
        self.extra_bytes += memory_when_parsed(value)
        self._images_bytes += memory_of_images(value)
        others = self.extra_bytes - self._images_bytes
        if self._size > limits.MAX_HISTORY_BYTES or others > limits.MAX_HTTP_PARSED_BYTES:
            raise InvalidRequest(
                f"the stored conversation is over the limit of {limits.MAX_HISTORY_BYTES:,} bytes; "
                "start a new one"
            )
        return msgspec.json.decode(value)


async def retrieve(caller: Caller, query: Mapping[str, str]) -> Raw:
    """Answers `GET /v1/responses/ID`."""
    return _entry(caller, query["id"], 404, None).response


async def delete(caller: Caller, query: Mapping[str, str]) -> Json:
    """Answers `DELETE /v1/responses/ID`."""
    response = msgspec.json.decode(await retrieve(caller, query))
    assert caller.store
    for each in (response, *response["output"]):
        caller.store.delete(caller.owner, each["id"])
    return {"id": response["id"], "object": "response", "deleted": True}


def _get(caller: Caller, key: str) -> bytes | None:
    return caller.store.get(caller.owner, key) if caller.store else None


def _entry(caller: Caller, key: str, status: int, code: str | None) -> _Entry:
    if key.startswith("resp_") and (value := _get(caller, key)):
        return msgspec.json.decode(value, type=_Entry)
    raise ApiError(status, code, f"there is no response {key[:80]!r}: {_WHY}")
