"""The client's options, from the names and the special values that other servers have for them."""

import secrets
from typing import Any

from tokenloom import InvalidRequest, ModelInfo
from tokenloom.protocol import limits
from tokenloom.protocol.options import OPTION_NAMES

Options = dict[str, Any]

# The client checks these itself. The others are ours to work out from each API's fields.
_OURS = OPTION_NAMES - {
    *("model", "request_id", "tenant"),
    *("logprobs", "return_logprob", "top_logprobs_num", "logprob_start_len"),
}
# In order of precedence.
_OTHER_NAMES = {
    "max_output_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "max_tokens": "max_new_tokens",
    "n_predict": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "n_cmpl": "n",
    "stop_sequences": "stop",
    "repeat_penalty": "repetition_penalty",
    "grammar": "ebnf",
    "reasoning_budget_tokens": "thinking_budget",
    "thinking_budget_tokens": "thinking_budget",
}
# Each is refused unless it is off, since the answer would be quite another without it.
_LACKING = {
    "mirostat": "the Mirostat sampler is not supported; leave mirostat out, and use min_p or top_p",
}
_WHOLE_CONTEXT = 2**31 - 1
# An option with one of these values gets the other. None is the default.
_SPECIAL_VALUES = (
    ("max_new_tokens", -1, None),
    ("thinking_budget", -1, None),
    ("ebnf", "", None),
    ("top_k", 0, -1),
    ("repeat_last_n", -1, _WHOLE_CONTEXT),
    ("dry_penalty_last_n", -1, _WHOLE_CONTEXT),
)
_LLAMA_SERVER_DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
_LLAMA_SERVER_WINDOW = 64
_NO_PENALTIES = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}

OPTION_FIELDS = _OURS.union(_OTHER_NAMES, _LACKING)
RANDOM_SEED = 2**32 - 1  # as llama-server reports it
BAN = -limits.MAX_LOGIT_BIAS


def take_options(fields: dict[str, Any]) -> Options:
    """Takes the options out of a body's fields, and returns them as the client names them."""
    for name in _LACKING.keys() & fields.keys():
        if fields.pop(name):
            raise InvalidRequest(_LACKING[name])
    options = {name: fields.pop(name) for name in _OURS & fields.keys()}
    for theirs, ours in _OTHER_NAMES.items():
        if theirs in fields:
            options.setdefault(ours, fields.pop(theirs))
    for name, special, meaning in _SPECIAL_VALUES:
        if options.get(name) == special:
            options[name] = meaning
    if isinstance(stop := options.get("stop"), str | list):
        stops = [stop] if isinstance(stop, str) else stop
        options["stop"] = [each for each in stops if each != ""] or None
    if isinstance(base := options.get("dry_base"), int | float) and base < 1:
        del options["dry_base"]
    if isinstance(adapters := options.get("lora"), list):
        options["lora"] = _read_adapters(adapters) or None
    if options.get("top_p") == 0:  # only the likeliest
        options |= {"top_p": 1, "top_k": 1}
    return options


def _read_adapters(listed: list[Any]) -> dict[str, Any]:
    """Reads llama-server's list of adapters, in which an entry without a scale is off."""
    if not all(isinstance(each, dict) and each.keys() & {"id", "name"} for each in listed):
        raise InvalidRequest('lora must be a list such as [{"id": 0, "scale": 1.0}]')
    return {str(each.get("name", each.get("id"))): each.get("scale", 0) for each in listed}


def as_llama_server_has(given: Options, model: ModelInfo) -> Options:
    """Returns the options with llama-server's defaults, under those of the model and its flags."""
    options: Options = _LLAMA_SERVER_DEFAULTS | model.sampling_defaults
    options |= {name: value for name, value in given.items() if value is not None}
    if options.get("seed") in (-1, RANDOM_SEED):
        options["seed"] = secrets.randbits(31)
    if any(options.get(name, off) != off for name, off in _NO_PENALTIES.items()):
        options.setdefault("repeat_last_n", _LLAMA_SERVER_WINDOW)
    if options.get("ignore_eos") is True:  # there it bans the end tokens
        if options.keys() & {"json_schema", "ebnf"}:
            raise InvalidRequest("with ignore_eos a grammar could never end; leave one of them out")
        options["logit_bias"] = options.get("logit_bias", {}) | dict.fromkeys(model.end_ids, BAN)
    return options
