"""What is kept of a call that has ended: its tenant's counts, and its one line in the log."""

from tokenloom.protocol import request_ids
from tokenloom.protocol.client_wire import Embed, Generate
from tokenloom.protocol.errors import Overloaded, RequestFailed, TokenloomError, UnknownModel
from tokenloom.protocol.status import TenantUsage
from tokenloom.router.core.accounts import charge
from tokenloom.router.records.calls import Call


def record(call: Call, model: str, outcome: TokenloomError | str, now: float) -> None:
    """Counts and logs a call. `model` is the name of the one that it came to, if any."""
    if isinstance(outcome, Overloaded):
        call.account.refusals[outcome.exceeded or "overload"] += 1
    elif isinstance(outcome, UnknownModel):
        call.account.refusals["model"] += 1
    if call.is_for_workers:
        _settle(call, model, isinstance(outcome, RequestFailed), now)
        _log(call, model, outcome, now)


def record_unread(message: Generate | Embed, error: TokenloomError) -> None:
    """Logs a call that was refused before it was known whose it is."""
    asked = message if isinstance(message, Generate) else message.call
    request_id = asked.request_id if request_ids.is_valid(asked.request_id) else ""
    request_ids.log_outcome(request_id, "", asked.model, error)


def _settle(call: Call, model: str, has_failed: bool, now: float) -> None:
    receipt = call.receipt
    prompt_tokens = receipt.prompt_tokens if receipt.workers else 0  # or else nobody read it
    charge(call, prompt_tokens + receipt.generated_tokens, now)
    if model and (receipt.workers or has_failed):
        requests = call.answer_count, call.answer_count * has_failed
        tokens = prompt_tokens, receipt.cached_tokens or 0, receipt.generated_tokens
        call.account.add_usage(TenantUsage(model, *requests, *tokens))


def _log(call: Call, model: str, outcome: TokenloomError | str, now: float) -> None:
    receipt, first = call.receipt, call.receipt.first_token_at
    # Not `call.options.tenant` as it stands, which may be a key's credential.
    has_own_name = call.account.is_anonymous and call.options.tenant in filter(None, call.tenant)
    decoding = 0.0 if first is None else receipt.last_token_at - first
    later_tokens = receipt.generated_tokens - receipt.first_tokens
    placed = now if receipt.placed_at is None else receipt.placed_at
    request_ids.log_outcome(
        call.options.request_id or receipt.name,
        call.options.tenant if has_own_name else call.account.name,
        model or call.options.model,
        outcome,
        worker=",".join(receipt.workers),
        prompt_tokens=receipt.prompt_tokens,
        cached_tokens=receipt.cached_tokens or 0,
        generated_tokens=receipt.generated_tokens,
        queued_seconds=round(placed - call.arrived, 3),
        first_token_seconds=None if first is None else round(first - call.arrived, 3),
        tokens_per_second=round(later_tokens / decoding, 1) if decoding > 0 else None,
        moves=receipt.moves,
        seconds=round(now - call.arrived, 3),
    )
