"""Our answer to each of llama-server's flags, and to a few that older releases of it had.

A flag that we spell the same way keeps our meaning. Its row adds only values that ours refuses.
"""

from pathlib import Path

from tokenloom.cli.llama_server.answers import Ours, Refused, Row, Unneeded, Variable
from tokenloom.protocol.errors import StartupError
from tokenloom.runtime.flags import comma_separated
from tokenloom.worker.config import MAX_MEGABYTES, MAX_TOKENS, NO_PROJECTOR

FILE_OF_REPO = "--hf-file"  # which becomes a part of --model

_ON, _OFF, _AUTO = "on|enabled|true|1", "off|disabled|false|0", "auto|-1"
_ZERO, _NEGATIVE = r"0(\.0*)?", r"-[0-9.]+"
_NGRAMS = r"ngram-[\w-]+(,ngram-[\w-]+)*"
_CACHE_TYPES = "f16|f32|q8_0|q4_0"
_MAX_KEY_FILE_LENGTH = 64 << 10  # the keys go to `serve`'s frontend in one variable

_DEFAULT = Ours()
_IS_DEFAULT = Unneeded("it is our default")
_FITS = Unneeded("every size that you do not set is fitted to the memory")
_LOADING = Unneeded("the worker maps or copies the weights, as suits the free memory")
_DRAFTS = Unneeded("the length of drafts adapts, unless --draft-tokens fixes it")
_NO_MEDIA = Refused("tokenloom takes no audio or video, and reads no files for a request")
_WITH_MODEL = Refused("the projector goes on the model's first GPU; leave it out")
_NO_MIROSTAT = Refused("tokenloom has no Mirostat; use --min-p or --top-n-sigma")
_NO_LOCKING = Refused("tokenloom does not lock its memory; leave it out")
_NO_TOOLS = Refused("tokenloom runs no tools or MCP servers itself; the client runs them")
_ONE_ORDER = Refused("the samplers' order cannot be chosen; leave it out")
_SHARES_SETTINGS = Refused("a draft model takes the main model's settings; leave it out")


def _in_requests(field: str) -> Refused:
    return Refused(f"give {field} in each request")


def _same(flags: str, default: str = "") -> list[Row]:
    """Makes the rows of flags that we have too. Their `default` values mean what none does."""
    return [Row(f"{f} N", Ours(f), {default: _DEFAULT} if default else {}) for f in flags.split()]


def _read_keys(path: str) -> list[str]:
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_KEY_FILE_LENGTH + 1)
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read the --api-key-file: {error}") from None
    keys = [key for line in text.splitlines() if (key := line.strip()) and key[0] != "#"]
    is_wrong = any("," in key or not key.isprintable() for key in keys)
    if not keys or is_wrong or len(text) > _MAX_KEY_FILE_LENGTH:
        raise StartupError(
            f"--api-key-file takes up to {_MAX_KEY_FILE_LENGTH:,} characters, with one key on "
            "each line and no comma in a key"
        )
    return keys


_MODELS = [
    Row("-m --model -hf -hfr --hf-repo MODEL", Ours("--model")),
    Row("-hff --hf-file FILE", Ours(FILE_OF_REPO)),
    Row("-hft --hf-token TOKEN", Variable("HF_TOKEN")),
    Row("--offline", Variable("HF_HUB_OFFLINE", "1")),
    Row("-a --alias NAME", Ours("--alias")),
    Row("--tags TAGS", Refused("models have no tags; leave it out")),
    Row("-mu --model-url -dr --docker-repo URL", Refused("download the file, and give its path")),
    Row("--ple --shard FILES", Refused("keep a model's parts in one folder, and give the first")),
    Row("-cl --cache-list", Refused("`tokenloom pull MODEL` prints where a model is")),
    Row("--check-tensors", Refused("tokenloom checks only that the file is whole; leave it out")),
    Row(
        "--models-dir --models-preset --models-max --models-memory-margin N",
        Refused("list the models in a cluster file, and give --config"),
    ),
    Row(
        "--models-autoload",
        Refused("a cluster file, for --config, says which load on demand"),
    ),
    Row("--no-models-autoload", Unneeded("no model loads on demand")),
    Row("--sleep-idle-seconds N", Refused("a worker keeps its model loaded"), {"-1": _IS_DEFAULT}),
    Row(
        "--embd-gemma-default --fim-qwen-1.5b-default --fim-qwen-3b-default --fim-qwen-7b-default "
        "--fim-qwen-7b-spec --fim-qwen-14b-spec --fim-qwen-30b-default --gpt-oss-20b-default "
        "--gpt-oss-120b-default --vision-gemma-4b-default --vision-gemma-12b-default",
        Refused("there are no presets; name the model with -hf"),
    ),
    *_same("--override-kv --rope-scaling --rope-scale --rope-freq-scale"),
    *_same("--rope-freq-base --yarn-orig-ctx", _ZERO),
    *_same("--yarn-ext-factor --yarn-attn-factor --yarn-beta-slow --yarn-beta-fast", _NEGATIVE),
]

_SIZES = [
    Row("-t --threads N", Ours("--threads"), {f"0|{_NEGATIVE}": _DEFAULT}),
    Row("-tb --threads-batch N", Ours("--threads", is_fallback=True), {f"0|{_NEGATIVE}": _DEFAULT}),
    Row(
        "-c --ctx-size N",
        Ours("--kv-tokens"),
        {"0": Ours("--max-model-len", "0", is_fallback=True)},
    ),
    Row("--kv-unified-per-slot N", Ours("--max-model-len"), {"0": _DEFAULT}),
    Row("-np --parallel N", Ours("--max-seqs"), {_NEGATIVE: _DEFAULT}),
    Row("-b --batch-size N", Ours("--batch-tokens", is_fallback=True)),
    Row("-ub --ubatch-size N", Ours("--batch-tokens")),
    Row("-cb --cont-batching", Unneeded("batching is always continuous")),
    Row("-nocb --no-cont-batching", Refused("batching is always continuous; use --max-seqs 1")),
    Row(
        "-fa --flash-attn [MODE]",
        Ours("--flash-attention", "on"),
        {
            _ON: Ours("--flash-attention", "on"),
            _OFF: Ours("--flash-attention", "off"),
            _AUTO: Ours("--flash-attention", "auto"),
        },
    ),
    Row("-fit --fit [MODE]", _FITS, {_ON: _FITS, _OFF: Unneeded("no size that you set changes")}),
    Row("-fitt --fit-target MIB", Refused("use --gpu-share to leave a part of each GPU free")),
    Row("-fitc --fit-ctx N", Refused("use --max-model-len, which fitting never lowers")),
    Row("-lm --load-mode MODE", _LOADING, {".*mlock": _NO_LOCKING}),
    Row("-lzm --lazy-mode MODE", _LOADING),
    Row("--mmap --no-mmap -dio --direct-io -ndio --no-direct-io", _LOADING),
    Row("--mlock", _NO_LOCKING),
    Row("--repack -nr --no-repack", Unneeded("--kernels decides how the weights are laid out")),
    Row("--warmup --no-warmup", Unneeded("a worker always times a few steps as it starts")),
    Row(
        "-C --cpu-mask -Cr --cpu-range -Cb --cpu-mask-batch -Crb --cpu-range-batch --cpu-strict "
        "--cpu-strict-batch CPUS",
        Refused("start tokenloom under taskset"),
    ),
    Row("--numa TYPE", Refused("start a worker for each node under numactl")),
    Row("--prio --prio-batch N", Refused("start tokenloom under nice"), {"0": _IS_DEFAULT}),
    Row("--poll --poll-batch N", Refused("the variable GOMP_SPINCOUNT sets how long threads spin")),
]

_GPUS = [
    # 99 is how people say "all", also where there may be no GPU.
    Row(
        "-ngl --n-gpu-layers N",
        Ours("--gpu-layers"),
        {rf"auto|all|99|[1-9]\d\d+|{_NEGATIVE}": _DEFAULT},
    ),
    *_same("--gpu-layers", f"auto|all|{_NEGATIVE}"),
    Row("-dev --device NAMES", Ours("--device"), {"none": Ours("--gpu-layers", "0")}),
    Row("--list-devices", Refused("`tokenloom doctor` lists them")),
    *_same("--rpc"),
    Row("-sm --split-mode MODE", Ours("--split-mode")),
    Row(
        "-ts --tensor-split SHARES",
        Ours("--tensor-split"),
        {".*/.*": Ours("--tensor-split", read=lambda shares: [shares.replace("/", ",")])},
    ),
    Row("-mg --main-gpu N", Ours("--main-gpu")),
    Row("-ot --override-tensor RULES", Ours("--override-tensor")),
    Row("-cmoe --cpu-moe", Ours("--cpu-moe", "true")),
    Row("-ncmoe --n-cpu-moe N", Ours("--n-cpu-moe")),
    Row("-ncffn --n-cpu-ffn N", Refused("use --override-tensor, as in 'blk\\.[0-9]\\.ffn=CPU'")),
    Row(
        "--moe-cache-mib --moe-cache-cpu-share N",
        Refused("tokenloom has no cache of experts; use --n-cpu-moe"),
        {_ZERO: _IS_DEFAULT},
    ),
    Row("-bs --backend-sampling", Ours("--device-sampling", "true")),
    Row("-kvo --kv-offload --op-offload", _IS_DEFAULT),
    Row("-nkvo --no-kv-offload", Refused("a layer's KV cache is where it is; lower --gpu-layers")),
    Row("--no-op-offload --no-host", Refused("tokenloom has no such switch; leave it out")),
]

_CACHES = [
    Row(
        "-ctk --cache-type-k -ctv --cache-type-v TYPE",
        Refused(f"--kv-type is one of {_CACHE_TYPES.replace('|', ', ')}"),
        {_CACHE_TYPES: Ours("--kv-type")},
    ),
    Row("-kvu --kv-unified", Unneeded("requests share one KV cache by default")),
    Row("-no-kvu --no-kv-unified", Ours("--kv-layout", "per-slot")),
    Row("--cache-prompt", Ours("--prefix-cache", "true")),
    Row("--no-cache-prompt", Ours("--prefix-cache", "false")),
    Row(
        "-cram --cache-ram MIB",
        Ours("--kv-host-mb"),
        {"-1": Ours("--kv-host-mb", f"{MAX_MEGABYTES}")},
    ),
    Row("--slot-save-path PATH", Refused("use --kv-disk, which saves and restores by itself")),
    Row("--cache-idle-slots", Unneeded("idle state goes to the host's memory when room is needed")),
    Row("--no-cache-idle-slots", Refused("use --kv-host-mb 0")),
    Row("-sps --slot-prompt-similarity N", Unneeded("a request reuses the longest cached prefix")),
    Row(
        "-ctxcp --ctx-checkpoints --swa-checkpoints -cms --checkpoint-min-step N",
        Unneeded("the prefix cache takes its own checkpoints"),
    ),
    Row("-dt --defrag-thold N", Unneeded("the KV cache needs no defragmenting")),
    Row(
        "--swa-full", Refused("tokenloom has no full-size cache for sliding windows; leave it out")
    ),
    Row(
        "--cache-reuse N",
        Refused("tokenloom reuses prefixes, and does not shift later parts; leave it out"),
        {"0": _IS_DEFAULT},
    ),
    Row("--no-context-shift", Unneeded("the context is never shifted")),
    Row("--context-shift", Refused("an answer ends when the context is full; raise --kv-tokens")),
    Row("--keep N", Unneeded("the context is never shifted, so all of the prompt is kept")),
]

_SAMPLING = [
    Row("--temp --temperature N", Ours("--temperature")),
    *_same("--top-k --top-p --min-p --presence-penalty --frequency-penalty --dynatemp-range"),
    *_same("--xtc-probability --xtc-threshold --dry-multiplier --dry-base --dry-allowed-length"),
    *_same("--dry-sequence-breaker"),
    Row("--typical --typical-p N", Ours("--typical-p")),
    Row("--top-nsigma --top-n-sigma N", Ours("--top-n-sigma")),
    Row("--dynatemp-exp N", Ours("--dynatemp-exponent")),
    Row(
        "--repeat-penalty N",
        Ours("--repetition-penalty", implies=Ours("--repeat-last-n", "64", is_fallback=True)),
    ),
    *(
        Row(f"{flag} N", Ours(flag), {"-1": Ours(flag, f"{MAX_TOKENS}")})
        for flag in ("--repeat-last-n", "--dry-penalty-last-n")
    ),
    Row("--mirostat N", _NO_MIROSTAT, {"0": _IS_DEFAULT}),
    Row("--mirostat-lr --mirostat-ent N", _NO_MIROSTAT),
    Row("--adaptive-target N", Refused("tokenloom has no adaptive-p"), {_NEGATIVE: _IS_DEFAULT}),
    Row("--adaptive-decay N", Refused("tokenloom has no adaptive-p")),
    Row(
        "--samplers NAMES",
        _ONE_ORDER,
        {"penalties;dry;top_n_sigma;top_k;typ_p;top_p;min_p;xtc;temperature": _IS_DEFAULT},
    ),
    Row("--sampler-seq --sampling-seq LETTERS", _ONE_ORDER, {"edskypmxt": _IS_DEFAULT}),
    Row("-n --predict --n-predict N", Ours("--max-tokens"), {_NEGATIVE: _IS_DEFAULT}),
    Row("-s --seed N", Ours("--default-seed"), {"-1": _IS_DEFAULT}),
    Row("--ignore-eos", _in_requests("ignore_eos")),
    Row("-l --logit-bias BIAS", _in_requests("logit_bias")),
    Row("--grammar --grammar-file GRAMMAR", _in_requests("grammar")),
    Row("-j --json-schema -jf --json-schema-file SCHEMA", _in_requests("response_format")),
    Row("-r --reverse-prompt TEXT", _in_requests("stop")),
    Row("-sp --special", _in_requests("skip_special_tokens: false")),
    Row("-e --escape", _IS_DEFAULT),
    Row("--no-escape", Refused("write a backslash twice in --dry-sequence-breaker")),
    Row("--spm-infill", Refused("tokenloom fills in only in the order prefix, suffix, middle")),
]

_SPECULATION = [
    Row(
        "-md --model-draft --spec-draft-model -hfd -hfrd --hf-repo-draft --spec-draft-hf MODEL",
        Ours("--draft"),
    ),
    Row(
        "--spec-type TYPES",
        Refused("--speculate takes one of off, ngram, draft, mtp and eagle3"),
        {
            "none": Ours("--speculate", "off"),
            "draft-simple": Ours("--speculate", "draft"),
            "draft-mtp": Ours("--speculate", "mtp"),
            "draft-eagle3": Ours("--speculate", "eagle3"),
            _NGRAMS: Ours("--speculate", "ngram"),
        },
    ),
    Row("--spec-default", Unneeded("drafts come from n-grams by default")),
    Row("--draft N", Ours("--draft"), {r"\d+": Refused("ours names a model; use --draft-tokens")}),
    Row(
        "--spec-draft-n-max --spec-draft-n-min --spec-draft-p-min --spec-draft-p-split --draft-n "
        "--draft-max --draft-min --draft-n-min --draft-p-min --draft-p-split N",
        _DRAFTS,
    ),
    Row(
        "--spec-ngram-mod-n-min --spec-ngram-mod-n-max --spec-ngram-mod-n-match "
        "--spec-ngram-simple-size-n --spec-ngram-simple-size-m --spec-ngram-simple-min-hits "
        "--spec-ngram-map-k-size-n --spec-ngram-map-k-size-m --spec-ngram-map-k-min-hits "
        "--spec-ngram-map-k4v-size-n --spec-ngram-map-k4v-size-m --spec-ngram-map-k4v-min-hits "
        "--spec-ngram-size-n --spec-ngram-size-m --spec-ngram-min-hits N",
        _DRAFTS,
    ),
    Row(
        "-lcs --lookup-cache-static -lcd --lookup-cache-dynamic FILE",
        Refused("n-grams are not kept in files; leave it out"),
    ),
    Row(
        "-ngld --gpu-layers-draft --n-gpu-layers-draft --spec-draft-ngl N",
        _SHARES_SETTINGS,
        {r"auto|all|99|[1-9]\d\d+|-1": Unneeded("a draft model goes on the main model's GPUs")},
    ),
    Row(
        "-ctkd --cache-type-k-draft --spec-draft-type-k -ctvd --cache-type-v-draft "
        "--spec-draft-type-v -td --threads-draft --spec-draft-threads -tbd --threads-batch-draft "
        "--spec-draft-threads-batch -Cd --cpu-mask-draft --spec-draft-cpu-mask -Crd "
        "--cpu-range-draft --spec-draft-cpu-range --cpu-strict-draft --spec-draft-cpu-strict "
        "--prio-draft --spec-draft-prio --poll-draft --spec-draft-poll -Cbd --cpu-mask-batch-draft "
        "--spec-draft-cpu-mask-batch --cpu-strict-batch-draft --spec-draft-cpu-strict-batch "
        "--prio-batch-draft --spec-draft-prio-batch --poll-batch-draft --spec-draft-poll-batch "
        "-devd --device-draft --spec-draft-device --spec-draft-n-ubatch -cd --ctx-size-draft N",
        _SHARES_SETTINGS,
    ),
    Row(
        "-otd --override-tensor-draft --spec-draft-override-tensor -ncmoed --n-cpu-moe-draft "
        "--spec-draft-n-cpu-moe --spec-draft-ncmoe N",
        Refused("a draft model's tensors cannot be placed one by one; leave it out"),
    ),
    Row(
        "-cmoed --cpu-moe-draft --spec-draft-cpu-moe",
        Refused("a draft model's experts stay with its layers; leave it out"),
    ),
    Row(
        "--spec-draft-backend-sampling --no-spec-draft-backend-sampling",
        Unneeded("the worker chooses where drafts are sampled"),
    ),
    Row("--spec-draft-sampling HOW", Unneeded("the worker chooses how drafts are sampled")),
    Row("--spec-synth-len --spec-synth-rates N", Refused("`tokenloom bench` measures real drafts")),
]

_CHATS = [
    Row("--jinja", Unneeded("chat templates always run as Jinja")),
    Row("--no-jinja", Refused("give --chat-template the name of a built-in template")),
    Row(
        "--chat-template NAME",
        Ours("--chat-template"),
        {r".*\{[{%].*[}%]\}.*": Refused("save the template in a file, and give its path")},
    ),
    Row("--chat-template-file FILE", Ours("--chat-template")),
    *_same("--chat-template-kwargs --reasoning-effort"),
    Row(
        "-rea --reasoning MODE",
        Ours("--reasoning"),
        {
            _ON: Ours("--reasoning", "on"),
            _OFF: Ours("--reasoning", "off"),
            _AUTO: Ours("--reasoning", "auto"),
        },
    ),
    Row(
        "--reasoning-format FORMAT",
        Refused("reasoning always comes apart from the text, in reasoning_content"),
        {"auto|deepseek": Unneeded("reasoning always comes in reasoning_content")},
    ),
    Row(
        "--reasoning-budget N",
        _in_requests("thinking_budget"),
        {"-1": _IS_DEFAULT, "0": Ours("--reasoning", "off")},
    ),
    Row("--reasoning-budget-message TEXT", Refused("a thinking_budget ends with no message")),
    Row(
        "--reasoning-preserve --no-reasoning-preserve",
        Refused(
            "give the template's own switch, such as preserve_thinking, in --chat-template-kwargs"
        ),
    ),
    Row("--skip-chat-parsing", Refused("chats are always parsed; /v1/completions gives raw text")),
    Row("--no-skip-chat-parsing", _IS_DEFAULT),
    Row("--prefill-assistant", Refused("use --like-llama-server, which continues such a message")),
    Row("--no-prefill-assistant", Unneeded("only --like-llama-server continues such a message")),
]

_HTTP = [
    *_same("--host --port --api-key"),
    Row("--api-key-file FILE", Ours("--api-key", read=_read_keys)),
    Row(
        "--cors-origins ORIGINS",
        Ours("--allow-origin", read=comma_separated),
        {"localhost": _IS_DEFAULT},
    ),
    Row(
        "--cors-methods --cors-headers NAMES", Refused("use --allow-origin, which allows the API's")
    ),
    Row("--cors-credentials", Refused("pages send an API key, not cookies; use --allow-origin")),
    Row("--no-cors-credentials", _IS_DEFAULT),
    Row("--ssl-key-file FILE", Ours("--tls-key")),
    Row("--ssl-cert-file FILE", Ours("--tls-cert")),
    Row("--api-prefix --path PATH", Refused("mount tokenloom.asgi's app in one of your own")),
    Row("--reuse-port", Refused("give each `tokenloom frontend` a port of its own")),
    Row("--connect", Refused("there is no tunnel; `tokenloom worker --connect` joins a router")),
    Row("--connect-code CODE", Refused("there is no tunnel")),
    Row("-to --timeout N", Unneeded("a request may take as long as it needs")),
    Row("--sse-ping-interval N", Unneeded("a stream that waits always gets keep-alive comments")),
    Row("--threads-http N", Unneeded("the frontend needs no thread for each connection")),
    Row("--metrics --slots --ui --webui", Unneeded("the frontend always serves that")),
    Row("--no-slots --no-ui --no-webui", Refused("the frontend always serves that; leave it out")),
    Row("--props", Refused("settings cannot be changed over HTTP; leave it out")),
    Row(
        "--ui-config --webui-config --ui-config-file --webui-config-file JSON",
        Refused("our web page has no settings; leave it out"),
    ),
    Row("--tools --tools-runtime --mcp-servers-config --mcp-servers-json TOOLS", _NO_TOOLS),
    Row(
        "-ag --agent --ui-mcp-proxy --webui-mcp-proxy --ui-mcp-proxy-allow-private-urls "
        "--allow-unauthenticated-tools",
        _NO_TOOLS,
    ),
    Row("-no-ag --no-agent --no-ui-mcp-proxy --no-webui-mcp-proxy", _IS_DEFAULT),
]

_OTHER_KINDS = [
    Row("-mm --mmproj FILE", Ours("--mmproj")),
    *_same("--image-min-tokens --image-max-tokens", "-1"),
    Row("-mmu --mmproj-url URL", Refused("download the projector, and give it as --mmproj")),
    Row("--no-mmproj --no-mmproj-auto", Ours("--mmproj", NO_PROJECTOR)),
    Row("--mmproj-auto --mmproj-offload", _IS_DEFAULT),
    Row("--no-mmproj-offload", _WITH_MODEL),
    Row("-mmdev --mmproj-device DEVICE", _WITH_MODEL),
    Row("--mtmd-batch-max-tokens N", Unneeded("images are encoded in slices between the steps")),
    Row("--media-allow-private-urls", Refused("list the hosts of images with --image-host")),
    Row(
        "--video-fps --video-timestamp-interval --video-ffmpeg-dir --media-path --tts-lang "
        "--tts-voice N",
        _NO_MEDIA,
    ),
    Row("--embedding --embeddings", Unneeded("a model's file, or --pooling, says that it embeds")),
    Row("--pooling HOW", Ours("--pooling"), {"none": Refused("every input gets one vector")}),
    Row("--embd-normalize N", _in_requests("embd_normalize"), {"2": _IS_DEFAULT}),
    Row("--rerank --reranking", Ours("--pooling", "rank")),
    Row("--lora --lora-scaled FILE", Ours("--lora")),
    Row("--lora-init-without-apply", Refused("give each adapter as --lora NAME=FILE")),
    Row(
        "--control-vector --control-vector-scaled FILE", Refused("tokenloom has no control vectors")
    ),
    Row("--control-vector-layer-range START END", Refused("tokenloom has no control vectors")),
]

_LOGS = [
    Row("-v --verbose --log-verbose", Ours("--log-level", "debug")),
    Row(
        "-lv --verbosity --log-verbosity N",
        Ours("--log-level"),
        {
            "0|1": Ours("--log-level", "error"),
            "2": Ours("--log-level", "warning"),
            "3": Ours("--log-level", "info"),
            r"\d+": Ours("--log-level", "debug"),
        },
    ),
    Row("--log-disable", Ours("--log-level", "error")),
    Row("--log-jsonl", Ours("--log-format", "json")),
    Row("--no-log-jsonl", Ours("--log-format", "text")),
    Row("--log-file FILE", Refused("the log goes to stderr; redirect that")),
    Row("--log-prompts-dir PATH", Refused("prompts are never logged; leave it out")),
    Row(
        "--log-colors [MODE]",
        Refused("the log has no colours; leave it out"),
        {_ON: Refused("the log has no colours; leave it out"), f"{_OFF}|{_AUTO}": _IS_DEFAULT},
    ),
    Row("--log-prefix --no-log-timestamps --no-perf", _IS_DEFAULT),
    Row("--no-log-prefix", Refused("each line names its process; leave it out")),
    Row("--log-timestamps", Refused("use --log-format json, whose lines have the time")),
    Row("--perf", Unneeded("timings are always in the frontend's /metrics")),
    Row("--usage", Refused("use --help")),
    Row("--completion-bash", Refused("tokenloom has no completion script")),
]

ROWS = [
    *_MODELS, *_SIZES, *_GPUS, *_CACHES, *_SAMPLING, *_SPECULATION, *_CHATS, *_HTTP,
    *_OTHER_KINDS, *_LOGS,
]  # fmt: skip
