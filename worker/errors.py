"""How a decode step can fail."""

from tokenloom.protocol.errors import TokenloomError


class DecodeError(TokenloomError):
    """`code` is what `llama_decode` returned, or would have."""

    code: int


class NoKvCacheSlot(DecodeError):
    code = 1

    def __init__(self) -> None:
        super().__init__("the KV cache has no room for the batch")


class NTokensZero(DecodeError):
    code = -1

    def __init__(self) -> None:
        super().__init__("the batch is empty")


class Unknown(DecodeError):
    def __init__(self, code: int, reason: str = "") -> None:
        self.code = code
        super().__init__(
            f"llama_decode failed with code {code}" + (f": {reason}" if reason else "")
        )
