"""The routes of every API, each with its handler and the shape of its errors."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from tokenloom.frontend.anthropic.errors import describe_error as anthropic_error
from tokenloom.frontend.anthropic.messages import Messages
from tokenloom.frontend.api.bodies import Json, fields_of
from tokenloom.frontend.api.caller import Caller
from tokenloom.frontend.api.chats import ChatRequest
from tokenloom.frontend.api.errors import ErrorFormat
from tokenloom.frontend.api.request import ModelRequest
from tokenloom.frontend.llama_server import state, tokens
from tokenloom.frontend.llama_server.completion import Completion, Infill
from tokenloom.frontend.llama_server.errors import describe_error as llama_error
from tokenloom.frontend.openai import models
from tokenloom.frontend.openai.chat import ChatCompletion
from tokenloom.frontend.openai.completions import TextCompletion
from tokenloom.frontend.openai.errors import describe_error as openai_error
from tokenloom.frontend.responses import stored
from tokenloom.frontend.responses.response import Response
from tokenloom.frontend.retrieval.embeddings import LlamaEmbeddings, OpenAiEmbeddings
from tokenloom.frontend.retrieval.rerank import Rerank

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
EMBEDDINGS, RERANK = "/v1/embeddings", "/v1/rerank"

# It is given a POST's body, or else the parameters of the path and the query.
Handler = Callable[[Caller, Any], Awaitable[Any]]


class Api(NamedTuple):
    """The shape of a route's errors, and whose rules it follows."""

    describe_error: ErrorFormat
    is_llama_servers: bool = False
    keeps_its_errors: bool = True  # also like llama-server, because its agents act on them

    def like_llama_server(self) -> "Api":
        """Returns the API as llama-server has it."""
        return self._replace(is_llama_servers=True) if self.keeps_its_errors else LLAMA_SERVER


OPENAI = Api(openai_error, keeps_its_errors=False)
RESPONSES, ANTHROPIC = Api(openai_error), Api(anthropic_error)
LLAMA_SERVER = Api(llama_error, is_llama_servers=True)


class ModelRoute(NamedTuple):
    """A route that has a model do its task, over HTTP and in a batch."""

    request: Any  # a subclass of `ModelRequest`
    api: Api

    @property
    def fields(self) -> frozenset[str]:
        """The fields that its body may have."""
        return fields_of(self.request.body_type)

    @property
    def describe_error(self) -> ErrorFormat:
        """The shape of its errors."""
        return self.api.describe_error

    async def read(self, caller: Caller, body: Any) -> ModelRequest:
        """Checks a body, and returns the request that is ready to run."""
        request: ModelRequest = self.request(caller, body)
        return request


def _counting(kind: Callable[[Caller, Any], ChatRequest], **beside: str) -> Handler:
    async def count(caller: Caller, body: Any) -> Json:
        return {**beside, "input_tokens": len((await kind(caller, body).tokenize()).ids)}

    return count


async def _apply_template(caller: Caller, body: Any) -> Json:
    return {"prompt": await ChatCompletion(caller, body).prompt_text()}


MODEL_ROUTES = {
    CHAT: ModelRoute(ChatCompletion, OPENAI),
    COMPLETIONS: ModelRoute(TextCompletion, OPENAI),
    "/v1/responses": ModelRoute(Response, RESPONSES),
    "/v1/messages": ModelRoute(Messages, ANTHROPIC),
    "/chat/completions": ModelRoute(ChatCompletion, LLAMA_SERVER),
    "/responses": ModelRoute(Response, RESPONSES.like_llama_server()),
    "/completion": ModelRoute(Completion, LLAMA_SERVER),
    "/completions": ModelRoute(Completion, LLAMA_SERVER),
    "/infill": ModelRoute(Infill, LLAMA_SERVER),
    EMBEDDINGS: ModelRoute(OpenAiEmbeddings, OPENAI),
    "/embeddings": ModelRoute(LlamaEmbeddings, LLAMA_SERVER),
    "/embedding": ModelRoute(LlamaEmbeddings, LLAMA_SERVER),
    RERANK: ModelRoute(Rerank, OPENAI),
    "/v2/rerank": ModelRoute(Rerank, OPENAI),
    "/v1/reranking": ModelRoute(Rerank, LLAMA_SERVER),
    "/rerank": ModelRoute(Rerank, LLAMA_SERVER),
    "/reranking": ModelRoute(Rerank, LLAMA_SERVER),
}

ROUTES: list[tuple[str, str, Handler, Api]] = [
    *(("POST", path, route.read, route.api) for path, route in MODEL_ROUTES.items()),
    *(
        ("POST", f"{path}/input_tokens", _counting(kind, object="response.input_tokens"), api)
        for path, (kind, api) in MODEL_ROUTES.items()
        if kind in (ChatCompletion, Response)
    ),
    ("POST", "/v1/messages/count_tokens", _counting(Messages), ANTHROPIC),
    ("GET", "/v1/responses/{id}", stored.retrieve, RESPONSES),
    ("DELETE", "/v1/responses/{id}", stored.delete, RESPONSES),
    ("GET", "/v1/models", models.list_models, OPENAI),
    ("GET", "/v1/models/{name:path}", models.retrieve_model, OPENAI),
    ("GET", "/models", models.list_models, LLAMA_SERVER),
    ("POST", "/tokenize", tokens.tokenize, OPENAI),
    ("POST", "/detokenize", tokens.detokenize, OPENAI),
    ("GET", "/tokenizer_info", tokens.tokenizer_info, OPENAI),
    ("POST", "/apply-template", _apply_template, LLAMA_SERVER),
    ("GET", "/props", state.props, LLAMA_SERVER),
    ("GET", "/slots", state.slots, LLAMA_SERVER),
    ("GET", "/lora-adapters", state.adapters, LLAMA_SERVER),
]

# The routes whose bodies may have images in them.
_CHATS = [path for path, route in MODEL_ROUTES.items() if issubclass(route.request, ChatRequest)]
CHAT_PATHS = frozenset(
    [path for _, path, _, _ in ROUTES if path.startswith((*_CHATS, "/apply-template"))]
)
