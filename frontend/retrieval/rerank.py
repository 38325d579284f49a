"""`/v1/rerank`, in the layout of Jina and Cohere or in that of Text Embeddings Inference."""

from typing import Any

from tokenloom import InvalidRequest
from tokenloom.frontend.api.bodies import Json, read_body
from tokenloom.frontend.api.caller import Caller
from tokenloom.frontend.api.request import ModelRequest
from tokenloom.frontend.retrieval.bodies import Document, RerankBody


class Rerank(ModelRequest):
    """A request to sort documents by their relevance to a query."""

    body_type = RerankBody

    def __init__(self, caller: Caller, given: Any) -> None:
        super().__init__(caller)
        self._body = body = read_body(given, RerankBody, caller)
        if (body.documents is None) == (body.texts is None):
            raise InvalidRequest('give "documents": a list of texts')

    async def whole(self) -> Json | list[Json]:
        """Returns the reply as one value."""
        body, options = self._body, self._body.options(self.caller)
        options["truncate"] = body.max_tokens_per_doc or options["truncate"]
        texts = body.texts or list(map(_text_of, body.documents or ()))
        ranking = await self.caller.client.rerank(
            _text_of(body.query), texts, top_n=body.top_n, **options
        )
        results: list[Json] = []
        for index, score in ranking.results:
            result = {"index": index, "score" if body.texts else "relevance_score": score}
            shown: Json = {"text": texts[index]}
            shown = shown if body.texts else {"document": shown}
            results.append(result | shown if body.return_documents or body.return_text else result)
        if body.texts:
            return results
        return {
            "id": self.caller.request_id,
            "object": "list",
            "model": ranking.origin.model,
            "results": results,
            "usage": dict.fromkeys(("prompt_tokens", "total_tokens"), ranking.prompt_tokens),
        }


def _text_of(document: str | Document) -> str:
    return document if isinstance(document, str) else document.text
