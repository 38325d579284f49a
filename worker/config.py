"""A worker's settings. None means that the worker chooses from the model and the machine."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal

from tokenloom.protocol.aliases import ANY_NAME, alias_problem
from tokenloom.protocol.chat_format import FormatName
from tokenloom.protocol.engine.transfers import Role
from tokenloom.protocol.errors import InvalidRequest, StartupError
from tokenloom.protocol.limits import MAX_NAME_LENGTH
from tokenloom.protocol.options import GenerationOptions
from tokenloom.protocol.sampling_defaults import SAMPLING_KEYS, Defaults
from tokenloom.protocol.template_args import read_template_args, write_template_args
from tokenloom.protocol.transport.addresses import (
    DNS_SCHEME,
    check_address,
    is_host_and_port,
    is_local,
)
from tokenloom.runtime.flags import comma_separated
from tokenloom.worker.adapter_flags import AdapterFlag, read_adapter_flags
from tokenloom.worker.overrides import metadata_overrides, tensor_overrides

MAX_SEQS = 256  # llama.cpp's own limit
MAX_TOKENS = 1 << 24
_MAX_THREADS = 512
MAX_MEGABYTES = 1 << 30
NO_PROJECTOR = "none"  # as --mmproj
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_FLAG_OF = {"dry_sequence_breakers": "dry_sequence_breaker"}

Pooling = Literal["mean", "cls", "last", "rank"]


@dataclass(frozen=True, kw_only=True)
class WorkerConfig:
    """A worker's settings, one for each flag. Bad or conflicting values raise `StartupError`."""

    name: str | None = None
    """The model's name, by which requests choose it. Default: an --alias, else its file's."""
    alias: tuple[str, ...] = ()
    """Another name for it, or * for any name. May be repeated, or list several with commas."""
    chat_template: Path | None = None
    """A Jinja file, or a name such as chatml, to use instead of the model's own chat template."""
    chat_format: FormatName | None = None
    """How the model writes tool calls. Default: as its chat template does."""
    chat_template_kwargs: str | None = None
    """A JSON object of arguments for the chat template, for chats that leave them out."""
    reasoning: Literal["auto", "on", "off"] = "auto"
    """Whether the model thinks, unless a chat says. With auto, its template decides."""
    reasoning_effort: str | None = None
    """How hard it thinks, such as low or high, unless a chat says."""
    revision: str | None = None
    """A label that makes workers with different files, such as two quants, share their requests."""

    pooling: Literal["mean", "cls", "last", "rank", "off"] | None = None
    """How inputs become vectors or, with rank, scores. With off it generates. Default: its own."""
    lora: tuple[str, ...] = ()
    """A LoRA adapter that requests choose by its name, as NAME=FILE. May be repeated."""
    mmproj: str | None = None
    """The projector with which the model takes images, or none. Default: the one beside it."""
    image_min_tokens: int | None = None
    """The fewest tokens for an image, if the projector scales images freely."""
    image_max_tokens: int | None = None
    """The most tokens for an image, if the projector scales images freely."""

    model_defaults: bool = True
    """Take what an HTTP request leaves out from the sampling settings in the model's file."""
    temperature: float | None = None
    """This and the following are for HTTP requests that leave them out, before the file's."""
    top_k: int | None = None
    """How many of the likeliest tokens are kept. With 0 or -1, all are."""
    top_p: float | None = None
    """The share of the probability that is kept."""
    min_p: float | None = None
    """The least probability that is kept, as a part of the greatest."""
    typical_p: float | None = None
    """The share of the probability that locally typical sampling keeps."""
    top_n_sigma: float | None = None
    """How many standard deviations below the greatest logit are kept."""
    repetition_penalty: float | None = None
    """The factor against tokens that have occurred."""
    presence_penalty: float | None = None
    """What is taken from the logit of a token that the answer has."""
    frequency_penalty: float | None = None
    """The same, for each time that the answer has it."""
    repeat_last_n: int | None = None
    """How many of the last tokens those three penalties look at."""
    xtc_probability: float | None = None
    """How often XTC removes the likeliest tokens."""
    xtc_threshold: float | None = None
    """The probability from which XTC removes them."""
    dynatemp_range: float | None = None
    """How far the temperature moves each way with the entropy."""
    dynatemp_exponent: float | None = None
    """The power of the entropy by which it moves."""
    dry_multiplier: float | None = None
    """The strength of DRY's penalty on repeated sequences."""
    dry_base: float | None = None
    """The factor by which it grows with each token."""
    dry_allowed_length: int | None = None
    """The length from which a repetition counts."""
    dry_penalty_last_n: int | None = None
    """How many of the last tokens DRY looks at."""
    dry_sequence_breaker: tuple[str, ...] = ()
    """A text that ends a sequence for DRY, or none. May be repeated."""
    max_tokens: int | None = None
    """The most tokens in an answer."""
    default_seed: int | None = None
    """The seed, which is otherwise random."""

    threads: int | None = None
    """CPU threads. Default: the physical cores, shared between the workers of `serve`."""
    max_seqs: int | None = None
    """Requests decoded at once. Default: 32 to 64 on a CPU, 128 on a GPU, if they fit."""
    kv_tokens: int | None = None
    """Tokens in the KV cache, shared by all requests. Default: what suits the memory."""
    max_model_len: int | None = None
    """Longest prompt plus answer. Default: the model's context, at most the KV cache. 0: all."""
    batch_tokens: int = 512
    """Most tokens in one step."""
    max_pause_ms: int = 100
    """How long a step with prompt tokens should take while other requests are generating."""
    memory_share: float = 1.0
    """The part of the free memory from which this worker takes its defaults."""
    host_memory_mb: int | None = None
    """The host memory that its weights and KV cache are fitted to. Default: what is free."""

    kernels: Literal["auto", "stock"] = "auto"
    """With auto, the CPU runs our own kernels where it can. With stock, only llama.cpp's."""
    rpc: str | None = None
    """RPC servers whose devices count as GPUs, as HOST:PORT with commas."""
    device: str | None = None
    """The only GPUs to use, such as CUDA0,CUDA1 or an --rpc address. Default: all."""
    gpu_share: float = 1.0
    """The part of each GPU's whole memory within which this worker stays."""
    gpu_layers: int | None = None
    """Layers on the GPU. Default: as many as fit, once the experts have gone to the CPU."""
    cpu_moe: bool = False
    """Keep all experts' weights on the CPU."""
    n_cpu_moe: int = 0
    """Keep the experts' weights of so many layers, from the first, on the CPU."""
    override_tensor: tuple[str, ...] = ()
    """Put the tensors whose names match on a device, as REGEX=DEVICE. May be repeated."""
    split_mode: Literal["layer", "tensor", "row", "none"] = "layer"
    """How the model is spread over several GPUs. With none, it is all on --main-gpu."""
    tensor_split: str | None = None
    """Each GPU's share of the model, such as 3,1. Default: by free memory."""
    main_gpu: int = 0
    """The GPU for --split-mode none."""
    device_sampling: bool = False
    """Pick each row's likeliest tokens on the device. Cannot be used with speculation."""

    rope_scaling: Literal["none", "linear", "yarn"] | None = None
    """How RoPE is scaled. This and the following default to the model's own."""
    rope_scale: float | None = None
    """The factor by which RoPE scaling lengthens the context."""
    rope_freq_base: float | None = None
    """RoPE's base frequency."""
    rope_freq_scale: float | None = None
    """The inverse of --rope-scale."""
    yarn_orig_ctx: int | None = None
    """The context that YaRN lengthens."""
    yarn_ext_factor: float | None = None
    """YaRN's mix of extrapolation, from 0 to 1."""
    yarn_attn_factor: float | None = None
    """The scale of attention, unless YaRN extrapolates and so sets its own."""
    yarn_beta_fast: float | None = None
    """YaRN's low correction dimension."""
    yarn_beta_slow: float | None = None
    """YaRN's high correction dimension."""
    override_kv: tuple[str, ...] = ()
    """Replace a value of the model's metadata, as KEY=TYPE:VALUE. May be repeated."""

    kv_type: Literal["f16", "f32", "q8_0", "q4_0"] | None = None
    """Type of the KV cache. Default: f32 for an F32 model, else f16."""
    flash_attention: Literal["auto", "on", "off"] = "auto"
    """With auto, it is on wherever the device has it, unless the KV cache is f32."""
    kv_layout: Literal["auto", "pooled", "compact", "per-slot"] = "auto"
    """Pooled keeps idle prefixes on the device and compact does not; auto times the two."""
    prefix_cache: bool = True
    """Reuse the KV state of tokens that have been computed before."""
    kv_host_mb: int | None = None
    """Host memory for evicted KV state. Default: a quarter of what is free, at most 8192."""
    kv_disk: Path | None = None
    """A folder for KV state that leaves host memory. It survives restarts."""
    kv_disk_mb: int = 16_384
    """The most that this worker keeps in --kv-disk."""
    kv_transfer: bool = True
    """Fetch prefixes from other workers where that is quicker, and let them fetch this one's."""
    kv_listen: str | None = None
    """Where other workers fetch, as tcp://HOST:PORT. Default: any port facing the router."""
    role: Role = "both"
    """With prefill it reads long prompts, and with decode it carries their answers on."""

    speculate: Literal["off", "ngram", "draft", "mtp", "eagle3"] | None = None
    """Where drafts come from. Default: draft with --draft, else ngram if the model allows."""
    draft: str | None = None
    """The draft model, or the EAGLE-3 head."""
    draft_tokens: int | None = None
    """A fixed length for drafts. Default: it adapts to acceptance and load."""

    plugin: tuple[str, ...] = ()
    """A decode hook or tensor callback, as module:object[:name=value,...]. May be repeated."""

    def __post_init__(self) -> None:
        self._check_ranges()
        try:
            GenerationOptions.read(self.sampling_defaults({}))
        except InvalidRequest as error:
            name, _, problem = str(error).partition(" ")
            flag = _FLAG_OF.get(name, name).replace("_", "-")
            raise StartupError(f"--{flag} {problem}") from None
        if bad_alias := alias_problem(self.aliases):
            raise StartupError(bad_alias)
        if self.kv_listen:
            check_address(re.sub(r"^(tcp://.*):[*0]$", r"\1:1", self.kv_listen))  # any port will do
        read_template_args(self.template_args)
        tensor_overrides(self.override_tensor)
        metadata_overrides(self.override_kv)
        adapter_names = {each.name for each in self.adapters}
        needs_draft = self.speculate in ("draft", "eagle3")
        has_proposer = self.draft or self.speculate not in (None, "off")
        conflicts = (
            (
                self.name and not (self.name.isprintable() and len(self.name) <= MAX_NAME_LENGTH),
                f"--name takes up to {MAX_NAME_LENGTH} printable characters",
            ),
            (
                any(re.search("[\ud800-\udfff]", each) for each in self.dry_sequence_breaker),
                "--dry-sequence-breaker takes text in UTF-8",
            ),
            (needs_draft and not self.draft, f"--speculate {self.speculate} needs --draft MODEL"),
            (
                self.draft and self.speculate in ("ngram", "mtp"),
                "--draft needs --speculate draft or eagle3",
            ),
            (self.device_sampling and has_proposer, "--device-sampling needs --speculate off"),
            (
                adapter_names.intersection([self.name, *self.aliases]),
                "an adapter has the model's own name or alias; give it another in --lora NAME=FILE",
            ),
            (
                self.mmproj not in (None, NO_PROJECTOR) and self.has_head,
                f"--mmproj cannot be used with --speculate {self.speculate}; leave one out",
            ),
            (self.kv_disk and not self.prefix_cache, "--kv-disk needs the prefix cache"),
            (
                (self.role != "both" or self.kv_listen) and not self.takes_part_in_transfers,
                "--role and --kv-listen need --kv-transfer and --prefix-cache; leave them on",
            ),
            (
                self.kv_type in ("q8_0", "q4_0") and self.flash_attention == "off",
                f"--kv-type {self.kv_type} needs flash attention",
            ),
            (
                self.tensor_split and not any(self.gpu_shares),
                "--tensor-split takes a share for each GPU, such as 3,1",
            ),
            (
                not all(is_host_and_port(e) and e.count(":") == 1 for e in self.rpc_endpoints),
                f"--rpc takes HOST:PORT with commas, and no IPv6 address, not {self.rpc!r}",
            ),
            (self.rope_scale and self.rope_freq_scale, "give --rope-scale or --rope-freq-scale"),
            (
                self.split_mode == "tensor" and self.flash_attention == "off",
                "--split-mode tensor needs flash attention",
            ),
        )
        for is_wrong, message in conflicts:
            if is_wrong:
                raise StartupError(message)

    def check_exposure(self, has_key: bool, routers: Iterable[str]) -> None:
        """Raises `StartupError` if `kv_listen` alone would open the cluster to the network."""
        is_open = any(each.startswith(DNS_SCHEME) or not is_local(each) for each in routers)
        if self.kv_listen and not (has_key or is_open or is_local(self.kv_listen)):
            raise StartupError(
                f"anybody who can reach {self.kv_listen} could read cached state; make keys with "
                "`tokenloom keygen` and give --key"
            )

    @property
    def aliases(self) -> tuple[str, ...]:
        """The aliases one by one and sorted, from repeated flags and from lists with commas."""
        return tuple(sorted(set(comma_separated(*self.alias))))

    @property
    def adapters(self) -> list[AdapterFlag]:
        """The adapters of --lora. Raises `StartupError`."""
        return read_adapter_flags(self.lora)

    @property
    def has_head(self) -> bool:
        """Whether drafts come from a head, which reads the hidden state of every row of a step."""
        return self.speculate in ("mtp", "eagle3")

    @property
    def takes_part_in_transfers(self) -> bool:
        """Whether the settings let it exchange KV state with other workers."""
        return self.kv_transfer and self.prefix_cache

    @property
    def first_alias(self) -> str:
        """The alias that names a model with no --name. It is llama-server's choice too."""
        return next((alias for alias in self.aliases if alias != ANY_NAME), "")

    @property
    def template_args(self) -> str:
        """The defaults for the chat template's arguments, as JSON. Raises `StartupError`."""
        arguments = read_template_args(self.chat_template_kwargs or "")
        if (effort := self.reasoning_effort) and effort != "default":
            if not (effort.isprintable() and len(effort) <= MAX_NAME_LENGTH):
                raise StartupError("--reasoning-effort takes a word, such as low or high")
            arguments = {
                "enable_thinking": effort != "none",
                **arguments,
                "reasoning_effort": effort,
            }
        if self.reasoning != "auto":
            arguments["enable_thinking"] = self.reasoning == "on"
        return write_template_args(arguments)

    @property
    def dry_sequence_breakers(self) -> list[str] | None:
        """The breakers that were given, in which a backslash escapes as in C."""
        given = [each for each in self.dry_sequence_breaker if each != "none"]
        breakers = [re.sub(r"\\([nrt'\"\\])", lambda m: _ESCAPES.get(m[1], m[1]), e) for e in given]
        return breakers if self.dry_sequence_breaker else None

    @property
    def max_new_tokens(self) -> int | None:
        """`max_tokens` by the option's name, whose variable belongs to `generate` and `batch`."""
        return self.max_tokens

    @property
    def seed(self) -> int | None:
        """`default_seed` by the option's name, for the same reason."""
        return self.default_seed

    @property
    def rpc_endpoints(self) -> list[str]:
        """The HOST:PORT addresses in `rpc`, in order and without repeats."""
        return _names(self.rpc)

    @property
    def device_names(self) -> list[str]:
        """The names in `device`, in order and without repeats."""
        return _names(self.device)

    @property
    def rope(self) -> dict[str, str | float]:
        """The RoPE and YaRN settings that were given."""
        names = [field.name for field in fields(self) if field.name.startswith(("rope_", "yarn_"))]
        given = {name: value for name in names if (value := getattr(self, name)) is not None}
        if scale := given.pop("rope_scale", None):
            given["rope_freq_scale"] = 1 / scale
        return given

    def sampling_defaults(self, of_file: Mapping[str, int | float]) -> Defaults:
        """Returns the defaults for HTTP requests: those of the flags, and then the model's own."""
        given = {
            name: value for name in SAMPLING_KEYS if (value := getattr(self, name)) is not None
        }
        given |= {"top_k": -1} if self.top_k == 0 else {}
        return {**of_file, **given} if self.model_defaults else given

    def for_draft(self) -> "WorkerConfig":
        """Returns these settings without the overrides, which are meant for the main model."""
        cleared: dict[str, Any] = dict.fromkeys([*self.rope, "rope_scale"])
        return replace(self, override_kv=(), override_tensor=(), **cleared)

    @property
    def gpu_shares(self) -> list[float]:
        """Each GPU's share of the model, from `tensor_split`. Empty if that is unset or invalid."""
        try:
            shares = [float(share) for share in (self.tensor_split or "").split(",")]
        except ValueError:
            return []
        return shares if all(0 <= share < math.inf for share in shares) else []

    def _check_ranges(self) -> None:
        ranges = (
            ("max_tokens", 1, MAX_TOKENS),
            ("default_seed", 0, 2**32 - 1),
            ("top_k", -1, MAX_TOKENS),
            ("repeat_last_n", 0, MAX_TOKENS),
            ("dry_allowed_length", 0, MAX_TOKENS),
            ("dry_penalty_last_n", 0, MAX_TOKENS),
            ("threads", 1, _MAX_THREADS),
            ("max_seqs", 1, MAX_SEQS),
            ("kv_tokens", 2, MAX_TOKENS),
            ("max_model_len", 2, self.kv_tokens or MAX_TOKENS),
            ("batch_tokens", self.max_seqs or 1, 1 << 16),
            ("max_pause_ms", 1, 3_600_000),
            ("memory_share", 0.001, 1),
            ("host_memory_mb", 1, MAX_MEGABYTES),
            ("gpu_layers", 0, 1 << 16),
            ("gpu_share", 0.001, 1),
            ("n_cpu_moe", 0, 1 << 16),
            ("main_gpu", 0, 255),
            ("rope_scale", 0.001, 1000),
            ("rope_freq_base", 1, 1e12),
            ("rope_freq_scale", 0.001, 1000),
            ("yarn_orig_ctx", 1, MAX_TOKENS),
            ("yarn_ext_factor", 0, 1),
            ("yarn_attn_factor", 0.001, 1000),
            ("yarn_beta_fast", 0.001, MAX_TOKENS),
            ("yarn_beta_slow", 0.001, MAX_TOKENS),
            ("kv_host_mb", 0, MAX_MEGABYTES),
            ("kv_disk_mb", 1, MAX_MEGABYTES),
            ("draft_tokens", 1, 31),
            ("image_max_tokens", 1, 1 << 16),
            ("image_min_tokens", 1, self.image_max_tokens or 1 << 16),
        )
        for name, low, high in ranges:
            value = getattr(self, name)
            is_special = (name, value) == ("max_model_len", 0)
            if value is not None and not is_special and not low <= value <= high:
                flag = name.replace("_", "-")
                bound = {"max_model_len": " (--kv-tokens)", "batch_tokens": " (--max-seqs or more)"}
                raise StartupError(
                    f"--{flag} must be from {low} to {high}{bound.get(name, '')}, not {value}"
                )


def _names(listed: str | None) -> list[str]:
    names = (name.strip().removeprefix("tcp://") for name in (listed or "").split(","))
    return list(dict.fromkeys(filter(None, names)))
