"""Options are declared once, and reach a worker through TokenSpeed's structs."""

import math
import re

import pytest

from tokenloom import InvalidRequest
from tokenloom.protocol.client_wire import Generate, TokenPrompt
from tokenloom.protocol.codec import Decoder, decode_request, encode
from tokenloom.protocol.engine.adapter import EngineRequest, read_request, write_request
from tokenloom.protocol.options import OPTION_NAMES, CallOptions, GenerationOptions
from tokenloom.router.client.options import Options

GIVEN = {
    **{"max_new_tokens": 9, "min_new_tokens": 1, "n": 2, "stop": ["a"], "stop_token_ids": [1]},
    **{"ignore_eos": True, "no_stop_trim": True, "skip_special_tokens": False},
    **{
        "stream_interval": 2,
        "thinking_budget": 3,
        "thinking_markers": ("<a>", "</a>"),
        "cache_salt": "salt",
        "cache_prompt": False,
        "seed": 4,
        "lora": {"a": 0.5},
    },
    **{"temperature": 0.5, "top_k": 5, "top_p": 0.9, "min_p": 0.1, "logit_bias": {"1": 2.0}},
    **{"frequency_penalty": 0.1, "presence_penalty": 0.2, "repetition_penalty": 1.1},
    **{"typical_p": 0.5, "top_n_sigma": 1.0, "xtc_probability": 0.5, "xtc_threshold": 0.2},
    **{"dynatemp_range": 0.5, "dynatemp_exponent": 2.0, "repeat_last_n": 0},
    **{"dry_multiplier": 0.8, "dry_base": 2.0, "dry_allowed_length": 3},
    **{"dry_penalty_last_n": 2**63, "dry_sequence_breakers": [], "post_sampling_probs": True},
    **{"json_schema": "{}", "regex": "a", "ebnf": "b", "structural_tag": "{}"},
    **{"return_logprob": True, "logprobs": 1, "top_logprobs_num": 2, "logprob_start_len": 0},
}


def test_the_clients_type_hints_name_every_option():
    clients_own = {"model_defaults", "fit_to_context", "return_progress"}
    assert Options.__annotations__.keys() == OPTION_NAMES | clients_own


@pytest.mark.parametrize("name", GenerationOptions.__struct_fields__)
def test_an_option_crosses_both_wires(name):
    options = GenerationOptions.read({name: GIVEN[name]})
    call = CallOptions(model="m", request_id="r", tenant="t", priority=1, deadline=2.0)
    sent = encode(Generate.of(0, TokenPrompt([1]), call, options))
    assert Decoder(Generate)(sent).read_options() == (call, options) != (call, GenerationOptions())
    if name not in ("n", "stop"):  # which are the router's work
        request = EngineRequest([1, 2], 2, options, stream=True)
        assert read_request(decode_request(encode(write_request("r", request))), 0) == request


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"temperature": -1}, "temperature must be from 0 to 100, not -1.0"),
        ({"top_p": 0}, "top_p must be above 0 and at most 1, not 0.0"),
        ({"max_new_tokens": -1}, "max_new_tokens must be at least 0, not -1"),
        ({"n": 1.5}, "n has the wrong type: Expected `int`, got `float`"),
        ({"cache_salt": "x" * 2000}, "cache_salt has 2,000 characters; the limit is"),
        ({"stop": ["a", ""]}, "stop must be at most"),
        ({"logit_bias": {"x": 1}}, "logit_bias must be at most"),
        ({"dry_sequence_breakers": ["a"] * 65}, "dry_sequence_breakers must be at most 64 strings"),
        ({"dry_sequence_breakers": ["a" * 257]}, "dry_sequence_breakers must be at most 64"),
        (
            {"dry_sequence_breakers": [f"{n:<99}" for n in range(26)]},
            "dry_sequence_breakers take 1,040 bytes and the limit is 1,024",
        ),
        ({"repeat_last_n": -1}, "repeat_last_n must be at least 0, not -1"),
        ({"regex": "a", "ebnf": "b"}, "give one grammar, not regex and ebnf"),
    ],
    ids=lambda value: ",".join(value) if isinstance(value, dict) else "",
)
def test_a_refusal_names_the_option_and_its_range(given, message):
    with pytest.raises(InvalidRequest, match=f"^{re.escape(message)}"):
        GenerationOptions.read(given)


@pytest.mark.parametrize("name", [name for name, value in GIVEN.items() if type(value) is float])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_number_that_is_not_finite_is_refused(name, value):
    with pytest.raises(InvalidRequest, match=f"^{name} must be"):
        GenerationOptions.read({name: value})
