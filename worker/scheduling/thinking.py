"""`thinking_budget`: closing a reasoning block that has used up its tokens."""

from tokenloom.models.tokenizer import Tokenizer
from tokenloom.protocol.model_info import THINKING_MARKERS
from tokenloom.worker.grammar.tokens import ExactEncoder

_MARKERS = [(opening.encode(), closing.encode()) for opening, closing in THINKING_MARKERS]
_TAIL_BYTES = 32
_PROMPT_TAIL_TOKENS = 16


class ThinkingMarkers:
    """A model's markers of reasoning: a pair that it has tokens for, or `<think>` spelled out."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.pieces = pieces = tokenizer.pieces
        self.opening, self.closing = next((p for p in _MARKERS if p[1] in pieces), _MARKERS[0])
        self.closing_ids = (
            [pieces.index(self.closing)]
            if self.closing in pieces
            else ExactEncoder(tokenizer)(self.closing)
        )


class ThinkingBudget:
    """Counts one answer's tokens of reasoning."""

    def __init__(self, markers: ThinkingMarkers, budget: int, prompt: list[int]) -> None:
        self._markers = markers
        self._left = budget
        self._tail = b""
        ending = b"".join(markers.pieces[token] for token in prompt[-_PROMPT_TAIL_TOKENS:])
        self._thinking = ending.rstrip().endswith(markers.opening)  # as some templates do

    def record(self, token: int) -> None:
        """Takes note of the answer's next token, which may open or close a block."""
        markers = self._markers
        self._left -= self._thinking
        text = self._tail + markers.pieces[token]
        _, marker, rest = text.rpartition(markers.closing if self._thinking else markers.opening)
        self._thinking ^= bool(marker)
        self._tail = rest[-_TAIL_BYTES:]

    def forced(self) -> list[int]:
        """Returns the tokens that close the block, once its budget is spent."""
        return self._markers.closing_ids if self._thinking and self._left <= 0 else []
