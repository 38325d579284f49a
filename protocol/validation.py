"""The checks of a request that need its size, its tokens or its model."""

from collections.abc import Collection, Sequence

from tokenloom.protocol import limits
from tokenloom.protocol.errors import ContextExceeded, InvalidRequest
from tokenloom.protocol.images import check_image_bytes
from tokenloom.protocol.options import GenerationOptions


def check_size(size: int, images: Sequence[bytes] = ()) -> None:
    """Refuses a call whose encoded form is too large. Its `images` have limits of their own."""
    if images:
        check_image_bytes(images)
        size -= sum(map(len, images))
    if size > limits.MAX_REQUEST_BYTES:
        raise InvalidRequest(
            f"the request takes {size:,} bytes and the limit is {limits.MAX_REQUEST_BYTES:,}; "
            "shorten the prompt"
        )


def check_input_count(count: int) -> None:
    """Refuses a call to embed or to rerank that has no inputs, or too many."""
    if not 0 < count <= limits.MAX_INPUTS:
        raise InvalidRequest(
            f"give from 1 to {limits.MAX_INPUTS:,} inputs in a call, not {count:,}"
        )


def check_prompt(
    prompt: Collection[int],
    options: GenerationOptions,
    vocabulary_size: int,
    has_images: bool = False,
) -> None:
    """Refuses an empty prompt, ids outside the vocabulary, and too many prompt logprobs."""
    if has_images:
        if options.logprob_start_len >= 0:
            raise InvalidRequest("an image has no logprobs; leave logprob_start_len out")
        prompt = [token for token in prompt if token >= 0]
    if not prompt:
        raise InvalidRequest("the prompt is empty; give at least one token")
    check_in_vocabulary("the prompt", prompt, vocabulary_size)
    check_in_vocabulary("stop_token_ids", options.stop_token_ids or (), vocabulary_size)
    check_in_vocabulary("logit_bias", list(map(int, options.logit_bias or ())), vocabulary_size)
    start = options.logprob_start_len
    if not -1 <= start < len(prompt):
        raise InvalidRequest(
            f"logprob_start_len must be -1 or a position in the prompt's {len(prompt)} tokens, "
            f"not {start}"
        )
    values = (len(prompt) - start) * (1 + (options.top_logprobs or 0))
    if start >= 0 and values > limits.MAX_PROMPT_LOGPROBS:
        raise InvalidRequest(
            f"that is {values:,} prompt logprobs and the limit is {limits.MAX_PROMPT_LOGPROBS:,}; "
            "raise logprob_start_len or lower top_logprobs_num"
        )


def check_in_vocabulary(name: str, ids: Collection[int], size: int) -> None:
    """Refuses token ids that the model does not have. `name` says where they were given."""
    for token in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= token < size:
            raise InvalidRequest(
                f"{name} has token id {token}, outside the vocabulary (0 to {size - 1})"
            )


def tokens_needed(prompt_tokens: int, max_new_tokens: int | None) -> int:
    """Returns the context that a request is sure to need."""
    return prompt_tokens + (1 if max_new_tokens is None else max_new_tokens)


def check_fits(prompt_tokens: int, max_new_tokens: int | None, context: int) -> None:
    """Raises `ContextExceeded` if the prompt and the answer are longer than `context`."""
    needed = tokens_needed(prompt_tokens, max_new_tokens)
    if needed > context:
        raise ContextExceeded(context, prompt_tokens, needed - prompt_tokens)


def check_stop_strings(stops: Collection[str]) -> None:
    """Refuses stop strings that a request's options could not have."""
    GenerationOptions.read({"stop": list(stops)})
