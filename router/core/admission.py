"""How much the router holds for each tenant, and whom it turns away."""

import math
import sys
from collections.abc import Iterator

from tokenloom.protocol import limits
from tokenloom.protocol.client_wire import Describe
from tokenloom.protocol.errors import InvalidRequest, Overloaded
from tokenloom.protocol.options import GenerationOptions
from tokenloom.router.records.calls import Call, GenerateTask
from tokenloom.runtime.tenants import OPEN_TO_ALL, Quota, Tenant

_RATE_SECONDS = 10.0
_RETRY_SECONDS = (0.5, 30.0)
# What Python's objects take, as measured.
_CALL_BYTES, _REQUEST_BYTES, _ITEM_BYTES, _RESUMED_TOKEN_BYTES = 5120, 1536, 160, 56


class Admission:
    """Counts the open requests and their memory, in all and by tenant."""

    def __init__(self, max_requests: int) -> None:
        self.refusals = 0
        self.max_tenant_requests = int(max_requests * OPEN_TO_ALL)
        self._requests = Quota(max_requests, "requests")
        # Or raising --max-requests would soon have no effect.
        scale = max(1, max_requests / limits.MAX_OPEN_REQUESTS)
        self._memory = Quota(int(scale * limits.MAX_OPEN_REQUEST_BYTES), "bytes")
        self._sizes: dict[Tenant, dict[Call, int]] = {}  # oldest first
        self._recent_endings, self._last_ending = 0.0, 0.0

    @property
    def open_requests(self) -> int:
        """How many requests the admitted calls count as."""
        return self._requests.used

    def find_room(self, call: Call, size: int, now: float) -> Iterator[Call] | None:
        """Returns None if a call may take `size` bytes, or else calls that may give way to it.

        Those are heavier tenants', newest first. Raises `Overloaded` or `InvalidRequest`.
        """
        tenant = call.tenant
        for quota, whole, more in self._demands(call, size):
            if whole > quota.limit:
                raise InvalidRequest(
                    f"the call takes {whole:,} {quota.unit}, and the router holds {quota.limit:,}; "
                    "ask for fewer answers"
                    + ", or raise --max-requests"
                    * (quota is self._requests)
                )
            has_others = quota.held.amounts(tenant)[0] > whole - more
            if more > 0 and has_others and quota.is_over_share(tenant, more):
                raise self.refusal("this tenant has its share of the router", now)
            if quota.is_full(more):
                heavier = quota.held.heavier_than(tenant, more)
                return (other for each in heavier for other in reversed(self._sizes[each]))
        return None

    def admit(self, call: Call, size: int) -> None:
        """Counts a call that there is room for, or gives one that is counted a new size."""
        for quota, _, more in self._demands(call, size):
            quota.add(call.tenant, more)
        self._sizes.setdefault(call.tenant, {})[call] = size

    def release(self, call: Call, now: float) -> None:
        """Stops counting a call that has ended."""
        self._requests.add(call.tenant, -call.answer_count)
        self._memory.add(call.tenant, -self._sizes[call.tenant].pop(call))
        if not self._sizes[call.tenant]:
            del self._sizes[call.tenant]
        self._recent_endings = self._endings_at(now) + call.answer_count
        self._last_ending = now

    def refusal(self, why: str, now: float) -> Overloaded:
        """Counts a refusal, and returns its error."""
        self.refusals += 1
        reason = f"{why}, with {self._requests} and {self._memory} open; retry later or add workers"
        return Overloaded(reason, self._retry_after(now))

    def _demands(self, call: Call, size: int) -> list[tuple[Quota, int, int]]:
        """Returns each quota, with all that the call needs of it and the part that it lacks."""
        had, count = self._sizes.get(call.tenant, {}).get(call, 0), call.answer_count
        return [(self._requests, count, 0 if had else count), (self._memory, size, size - had)]

    def _endings_at(self, now: float) -> float:
        return self._recent_endings * math.exp(min(0, self._last_ending - now) / _RATE_SECONDS)

    def _retry_after(self, now: float) -> float:
        """Returns how long a tenth of the open requests will take to end, at the recent rate."""
        rate = max(self._endings_at(now), 1) / _RATE_SECONDS
        return round(
            min(max(self.open_requests / 10 / rate, _RETRY_SECONDS[0]), _RETRY_SECONDS[1]), 1
        )


def memory_of(call: Call, tokens: bytes = b"", options: GenerationOptions | None = None) -> int:
    """Returns the bytes that a waiting call takes, with its tokens and options once it has them."""
    task, size = call.task, _CALL_BYTES + _memory_of_text(call.options.model)
    if isinstance(task, Describe):
        return size + _memory_of_text(task.fingerprint)
    size += len(task.prompt if isinstance(task.prompt, bytes) else task.prompt.payload)
    size += sum(map(len, task.images))
    if not isinstance(task, GenerateTask):
        return size + len(tokens)
    size += call.answer_count * _REQUEST_BYTES + _memory_of_options(task.options)
    size += _memory_of_text(task.vocabulary) + _memory_of_text(task.revision)
    if tokens is not task.prompt:
        size += len(tokens)
    if options and options is not task.options:
        size += _memory_of_options(options)
    # Each resumed answer has its own copy of the prompt, followed by its tokens so far.
    resumed = (task.resume or {}).values()
    return size + sum([len(tokens) + len(each) * _RESUMED_TOKEN_BYTES for each in resumed])


def _memory_of_options(options: GenerationOptions) -> int:
    texts = [*options.grammars.values(), *(options.stop or ()), options.cache_salt]
    texts += [*(options.dry_sequence_breakers or ()), *(options.thinking_markers or ())]
    texts += options.lora or ()
    items = len(options.logit_bias or ()) + len(options.stop_token_ids or ())
    return sum(map(_memory_of_text, texts)) + items * _ITEM_BYTES


def _memory_of_text(text: str | None) -> int:
    if text is None:
        return 0
    # Once other text than ASCII has been sent on, Python keeps its UTF-8 beside it.
    return sys.getsizeof(text) + (0 if text.isascii() else len(text.encode()))
