"""Default addresses, and the bound on every queue and input. docs/limits.md explains each."""

ROUTER_ADDRESS = "tcp://127.0.0.1:30400"
HANDSHAKE_ADDRESS = "tcp://127.0.0.1:30500"

MAX_FRAME_BYTES = 64 << 20
MAX_REQUEST_BYTES = 4 << 20
MAX_STOP_STRINGS = 32
MAX_STOP_LENGTH = 256
MAX_STOP_TOKEN_IDS = 1024
MAX_LOGIT_BIAS_ENTRIES = 4096
MAX_LOGIT_BIAS = 100.0
MAX_TEMPERATURE = 100.0
MAX_CHOICES = 128
MAX_TOP_LOGPROBS = 64
MAX_PROMPT_LOGPROBS = 1 << 20
MAX_STREAM_INTERVAL = 1024
MAX_GRAMMAR_LENGTH = 128 << 10
MAX_RID_LENGTH = 1024
MAX_SALT_LENGTH = 256
MAX_PRIORITY = 100
MAX_NAME_LENGTH = 256  # of a model
MAX_REQUEST_ID_LENGTH = 64
MAX_TEMPLATE_LENGTH = 256 << 10

MAX_HTTP_BODY_BYTES = MAX_REQUEST_BYTES
MAX_HTTP_HEAD_BYTES = 64 << 10
MAX_HTTP_PARSED_BYTES = 96 << 20  # the memory of one body's values
MAX_HTTP_MEMORY_BYTES = 1 << 30  # of all open requests
MAX_REPLY_LOGPROB_BYTES = 128 << 20  # as JSON, unless it is streamed
MAX_HTTP_ANSWERS = 1024  # prompts times `n`
MAX_HTTP_CONNECTIONS = 16_384
MAX_TOOLS = 128
MAX_BATCH_BYTES = 1 << 30

MAX_OPEN_REQUESTS = 16_384
MAX_OPEN_REQUEST_BYTES = 256 << 20
MAX_MODELS = 64
MAX_REVISIONS = 8  # of one model at once
MAX_CULPRITS = 1024
MAX_ROUTERS_PER_NAME = 64
MAX_WORKER_REQUESTS = 4096
MAX_UNSENT_MESSAGES = 65_536
MAX_UNSENT_BYTES = 256 << 20  # from a router to its clients
MAX_UNREAD_CALLS = 32  # of one connection, in a router; the rest wait in the sender
MAX_WORKERS_PER_INDEX = 64
MAX_CACHED_GRAMMARS = 64
MAX_COMPILING_GRAMMARS = 512
MAX_ENTRIES_PER_TIER = 4096
MAX_INDEXED_ENTRIES = 16_384
MAX_INDEXED_TOKENS = 1 << 24

TOKENIZE_SECONDS = 20.0
CLUSTER_WAIT_SECONDS = 30.0  # for a worker, a detokenizer or a router to be there again
REJOIN_SECONDS = 2.0  # after a router starts, in which a model's workers may be yet to come
RETIRE_SECONDS = 600.0  # without a worker, after which a model's name is unknown
HTTP_BODY_SECONDS = 60.0
FROZEN_SECONDS = 3.0  # of a worker or a detokenizer
STUCK_SECONDS = 5.0  # of a worker's loop, beyond what it said that a step might take
SILENT_PEER_SECONDS = 10.0  # of a client to its router, and of a router to its worker
PROBE_SECONDS = 30.0  # for a worker to answer one
RESTART_SECONDS = 30.0  # of being set aside, after which a worker should be restarted
CULPRIT_SECONDS = 60.0  # in which a request that has crashed workers is refused at once
DRAIN_SECONDS = 30.0  # for open requests to finish after a stop signal, unless a flag says
GRAMMAR_COMPILE_SECONDS = 20.0
GRAMMAR_STEP_SECONDS = 0.5
