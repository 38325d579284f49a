"""The maps that an engine and its gateway exchange before any request.

Our additions sit under the key `tokenloom`, which other peers ignore. A peer gets our own
message types only after it has sent that key.
"""

from typing import Any

from msgspec import UNSET, Struct, UnsetType

from tokenloom.protocol.adapters import Adapter
from tokenloom.protocol.tasks import ModelTask

EXTENSION_VERSION = 4


class WorkerFacts(Struct):
    """What our worker tells our router of itself.

    `HELLO` has only the names and digests, from which the router tells if it needs the vocabulary.
    """

    version: int = EXTENSION_VERSION
    model: str = ""  # what its first alias or else its file calls it
    device: str = ""
    vocabulary_hash: str = ""
    vocabulary: bytes = b""  # a GGUF file without tensors; empty unless the router needs it
    name: str = ""  # from --name
    chat_template: str | None = None  # from --chat-template
    kernels: str = ""  # on its CPU: an instruction set's name, or stock
    # Its `adapter.FEATURES`. The default is those of the first release, which does not say.
    features: tuple[str, ...] = ("cache_salt", "prompt_length", "thinking_budget")
    header_hash: str = ""  # of its `vocabulary`, sent or not
    weights_hash: str = ""
    age_seconds: float = 0.0  # since it started, by which a router tells the newest revision
    chat_format: str = ""  # from --chat-format
    sampling_defaults: dict[str, int | float | list[str]] = {}  # its file's and its flags'
    aliases: tuple[str, ...] = ()  # from --alias
    template_args: str = ""  # JSON, from --chat-template-kwargs and the flags for reasoning
    task: ModelTask = "generate"
    dimensions: int = 0  # of its embeddings
    adapters: tuple[Adapter, ...] = ()  # from --lora
    projector: str = ""  # a digest of its --mmproj, with the settings that change what it makes
    role: str = "both"  # from --role
    kv_address: str = ""  # where peers fetch KV state; empty if it takes no part in transfers
    kv_fingerprint: str = ""  # the same in all workers that can load each other's state


class EngineStatus(Struct):
    """Engine to gateway: `HELLO`, and `READY` once it has the addresses."""

    status: str
    local: bool | None = None
    headless: bool | None = None
    parallel_config_hash: str | None = None
    tokenloom: WorkerFacts | UnsetType = UNSET


class Addresses(Struct):
    """The sockets that a gateway sends an engine to."""

    inputs: list[str]
    outputs: list[str]
    coordinator_input: str | None = None
    coordinator_output: str | None = None
    frontend_stats_publish_address: str | None = None


class RouterFacts(Struct):
    """What our router tells a worker, which marks it as ours."""

    version: int = EXTENSION_VERSION
    needs_vocabulary: bool = False
    refusal: str = ""  # why it gives no addresses


class HandshakeInit(Struct):
    """The gateway's answer to `HELLO`."""

    addresses: Addresses
    parallel_config: dict[str, Any] = {}
    tokenloom: RouterFacts | UnsetType = UNSET


class ReadyResponse(Struct):
    """The engine's capacity: its first message on the input socket."""

    max_model_len: int
    num_gpu_blocks: int = 0
    prefix_granularity: int = 1
    dp_stats_address: str | None = None
    dtype: str = "float16"
    multimodal_encoder_dtype: str | None = None
    vllm_version: str = ""
    world_size: int = 1
    data_parallel_size: int = 1
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    decode_context_parallel_size: int = 1
    data_parallel_rank: int = 0
    max_num_seqs: int = 0
    max_num_batched_tokens: int = 0
    instance_id: str = ""
    kv_cache_size_tokens: int | None = None
    kv_cache_max_concurrency: float | None = None
    kv_events_config: dict[str, Any] | None = None
    tokenloom: WorkerFacts | UnsetType = UNSET


def engine_identity(index: int) -> bytes:
    """Returns the ZeroMQ identity of the engine with this index."""
    return index.to_bytes(2, "little")
