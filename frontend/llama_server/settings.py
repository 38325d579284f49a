"""A request's options as llama-server reports them, in `generation_settings` and in `/props`."""

from msgspec import structs

from tokenloom.frontend.api.bodies import Json
from tokenloom.frontend.api.options import BAN, RANDOM_SEED, Options
from tokenloom.protocol.options import GenerationOptions

_DEFAULTS = structs.asdict(GenerationOptions())
_UNDER_OUR_NAMES = (
    *("temperature", "dynatemp_range", "dynatemp_exponent", "top_p", "min_p", "top_n_sigma"),
    *("xtc_probability", "xtc_threshold", "typical_p", "presence_penalty", "frequency_penalty"),
    *("dry_multiplier", "dry_base", "dry_allowed_length", "dry_penalty_last_n"),
    *("ignore_eos", "post_sampling_probs"),
)
# By their names there: our name, and the value that stands for None.
_OTHERS = {
    "seed": ("seed", RANDOM_SEED),
    "n_predict": ("max_new_tokens", -1),
    "max_tokens": ("max_new_tokens", -1),
    "repeat_penalty": ("repetition_penalty", 1.0),
    "repeat_last_n": ("repeat_last_n", 64),
    "stop": ("stop", []),
    "grammar": ("ebnf", ""),
    "n_probs": ("logprobs", 0),
}


def generation_settings(options: Options) -> Json:
    """Returns every setting that a request with these options runs with."""
    values = _DEFAULTS | options
    biases = (values["logit_bias"] or {}).items()
    return {
        **{name: values[name] for name in _UNDER_OUR_NAMES},
        **{
            name: none if values[ours] is None else values[ours]
            for name, (ours, none) in _OTHERS.items()
        },
        "top_k": max(values["top_k"], 0),
        "logit_bias": [{"token": k, "bias": None if bias == BAN else bias} for k, bias in biases],
        "mirostat": 0,
        "lora": [
            {"id": int(key) if key.isdecimal() else key, "scale": scale}
            for key, scale in (values["lora"] if isinstance(values["lora"], dict) else {}).items()
        ],
    }
