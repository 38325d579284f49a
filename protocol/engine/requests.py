"""Gateway to engine. Arrays are positional and their tails belong to upstream: add no field."""

import hashlib
from enum import Enum
from typing import Any

from msgspec import Struct


class MessageType(bytes, Enum):
    """The first frame of each message on an engine's input socket."""

    ADD = b"\x00"  # a TokenizedGenerateReqInput
    ABORT = b"\x01"  # an array of request ids
    CONTROL = b"\x02"
    REFUSE = b"\x80"  # ours: why the router will not use this worker
    DRAIN = b"\x81"  # ours: its requests have moved, and it is to exit
    LIVENESS_CHECK = b"\x82"  # ours: a request id, for its next report to repeat
    SET_ASIDE = b"\x83"  # ours, from version 2: its ailment, or an empty string once it is well
    EMBED = b"\x84"  # ours: an `EmbedRequest`, for a worker whose task takes one
    MEASURE_IMAGE = b"\x85"  # ours: a `MeasureImage`, for a worker with a projector
    # These two are ours, for a worker with a `kv_address`.
    HAND_OVER = b"\x86"  # the ids of requests to give back; it then stays until `DRAIN`
    WARM_UP = b"\x87"  # a `WarmUp`


class SamplingParams(Struct, array_like=True):
    """TokenSpeed's options. `adapter.py` turns them into ours and back."""

    max_new_tokens: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = -1
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    min_new_tokens: int = 0
    json_schema: str | None = None
    regex: str | None = None
    ebnf: str | None = None
    structural_tag: str | None = None
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    no_stop_trim: bool = False
    thinking_budget: int | None = None
    custom_params: dict[str, Any] | None = None
    stream_interval: int | None = None
    logit_bias: dict[str, float] | None = None
    seed: int | None = None
    logprobs: int | None = None
    n: int = 1
    stop_strs: str | list[str] | None = None
    stop_str_max_len: int = 0
    is_normalized: bool = False

    @property
    def stop_strings(self) -> list[str]:
        """`stop`, and its normalised spelling `stop_strs`, as one list."""
        strings: list[str] = []
        for given in (self.stop, self.stop_strs):
            strings += [given] if isinstance(given, str) else given or []
        return list(dict.fromkeys(strings))


class TokenizedGenerateReqInput(Struct, array_like=True, tag=True, kw_only=True):
    """TokenSpeed's request for one answer."""

    rid: str | None = None
    http_worker_ipc: str | None = None
    input_text: str | None = None
    input_ids: list[int]
    sampling_params: SamplingParams
    return_logprob: bool = False
    logprob_start_len: int = -1
    top_logprobs_num: int = 0
    token_ids_logprob: list[int] | None = None
    stream: bool = False
    input_embeds: Any = None
    session_params: Any = None
    custom_logit_processor: Any = None
    return_hidden_states: bool = False
    created_time: float = 0.0
    bootstrap_host: str | None = None
    bootstrap_port: int | None = None
    bootstrap_room: int | None = None
    input_multi_ids: Any = None
    input_extra_infos: Any = None
    input_ids_unpadded: list[int] | None = None
    multimodal_inputs: Any = None
    validation_error: str | None = None
    data_parallel_rank: int | None = None


def seed_from(rid: str) -> int:
    """Derives a seed from a request's id, for a request that gives none."""
    return int.from_bytes(hashlib.blake2b(rid.encode(), digest_size=7).digest())
