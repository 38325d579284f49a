"""The bodies of requests that embed and rerank."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from tokenloom.frontend.api.caller import Caller

_Tokens = Annotated[int, Meta(ge=1)]
_WHOLE_CONTEXT = -1


class InputsBody(Struct, kw_only=True):
    """The fields that the two kinds of request share."""

    model: str = ""
    truncate: bool = False
    truncate_prompt_tokens: Annotated[int, Meta(ge=_WHOLE_CONTEXT)] = 0  # vLLM's
    priority: int | None = None
    deadline: float | None = None

    def options(self, caller: Caller) -> dict[str, Any]:
        """Returns the client's options for these fields."""
        most = self.truncate_prompt_tokens
        return {
            "model": self.model,
            "request_id": caller.request_id,
            "tenant": caller.tenant,
            "priority": self.priority,
            "deadline": self.deadline,
            "truncate": most == _WHOLE_CONTEXT or most or self.truncate,
        }


class EmbeddingsBody(InputsBody, kw_only=True):
    """The body of `/v1/embeddings`."""

    input: str | list[Any] | None = None
    content: str | list[Any] | None = None  # llama-server's, whose reply is a bare list
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    embd_normalize: Annotated[int, Meta(ge=-1, le=16)] = 2


class Document(Struct):
    """A document as Jina's and Cohere's clients may wrap it."""

    text: str


class RerankBody(InputsBody, kw_only=True):
    """The body of `/v1/rerank`."""

    query: str | Document
    documents: list[str | Document] | None = None
    texts: list[str] | None = None  # as in Text Embeddings Inference, whose reply is a bare list
    top_n: Annotated[int, Meta(ge=0)] | None = None
    return_documents: bool = False
    return_text: bool = False
    max_tokens_per_doc: _Tokens | None = None
