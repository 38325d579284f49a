"""What the client does for an older router. One of wire version 1 takes no `Chat`."""

from msgspec import structs

from tokenloom.protocol.client_wire import (
    Accepted,
    Chat,
    ChatPrompt,
    Embed,
    Generate,
    InfillPrompt,
    Prompt,
    TextPrompt,
    Tokenize,
    TokenPrompt,
)
from tokenloom.protocol.engine.adapter import to_wire
from tokenloom.protocol.errors import InvalidRequest, RequestFailed
from tokenloom.protocol.fitting import shortened
from tokenloom.protocol.model_info import ModelInfo, vocabulary_of
from tokenloom.protocol.validation import check_fits
from tokenloom.router.chat.formats import NAMED
from tokenloom.router.chat.plan import ChatPlan, find_open_reasoning

READS_EVERY_PROMPT = 3  # the wire version from which a router does
TAKES_EVERY_TASK = 4  # and from which it takes images too
_ENDING_TOKENS = 16


def too_new(call: object) -> str:
    """Says why a router before `TAKES_EVERY_TASK` refuses a call, if its own error would not."""
    has_images = isinstance(call, Generate | Tokenize) and call.images
    task = call.task if isinstance(call, Embed) else "take images" if has_images else ""
    return task and f"this router is too old to {task}; upgrade the router"


def misreading(prompt: Prompt | Chat) -> InvalidRequest | None:
    """Returns the error for a prompt that a router before `READS_EVERY_PROMPT` would get wrong."""
    match prompt.prompt if isinstance(prompt, Chat) else prompt:
        case ChatPrompt(continues=True):
            task = "continue the assistant's last message"
        case TextPrompt(parse_special=False):
            task = "read control tokens as plain text"
        case InfillPrompt():
            task = "fill in the middle"
        case _:
            return None
    return InvalidRequest(f"this router is too old to {task}; upgrade the router")


def tokenize_call(call: Generate) -> Tokenize:
    """Makes the call that tokenizes this one's prompt."""
    prompt = call.prompt.prompt if isinstance(call.prompt, Chat) else call.prompt
    return Tokenize(0, prompt, call.model, call.tenant, call.images)


def fit_to_model(call: Generate, ids: list[int], model: ModelInfo) -> Generate:
    """Shortens a call as a newer router would, or raises what that would."""
    if call.resume and call.vocabulary not in ("", vocabulary_of(model.fingerprint)):
        raise RequestFailed("the cluster's model changed during the request")
    if not model.max_model_len:
        return call
    room, done = model.max_model_len - len(ids), max(map(len, (call.resume or {0: []}).values()))
    if call.fit_to_context and room > done:
        call = structs.replace(call, sampling=shortened(call.sampling, room))
    check_fits(len(ids), call.sampling.max_new_tokens, model.max_model_len)
    return call


def plain_call(call: Generate, ids: list[int], model: ModelInfo) -> tuple[Generate, Accepted]:
    """Turns a chat into a call with its token ids and its grammar, and makes its acceptance."""
    assert isinstance(call.prompt, Chat)
    chat_format, ending = NAMED[model.tool_format], model.decode(ids[-_ENDING_TOKENS:])
    open_reasoning, (_, options) = find_open_reasoning(chat_format, ending), call.read_options()
    plan = ChatPlan(call.prompt, options, chat_format, open_reasoning, model.control_spellings)
    sampling, _ = to_wire(plan.final_options(ending))
    plain = structs.replace(call, prompt=TokenPrompt(ids), sampling=sampling, model=model.name)
    return plain, Accepted(call.call_id, model.name, model.fingerprint, open_reasoning)
