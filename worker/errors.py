"""How a decode step can fail."""

from tokenloom.protocol.errors import TokenloomError, one_line


class DecodeError(TokenloomError):
    """`code` is what `llama_decode` returned or would have; from -4 down they are ours."""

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


class VetoedByDecodeHook(DecodeError):
    code = -4

    def __init__(self, reason: str) -> None:
        super().__init__(f"vetoed by the decode hook {one_line(reason)}")


class TensorCallback(DecodeError):
    """A plugin raised `failure` while it was looking at the tensor `tensor`."""

    code = -5

    def __init__(self, tensor: str, failure: BaseException) -> None:
        self.tensor = tensor
        self.failure = self.__cause__ = failure
        super().__init__(f"a tensor callback failed at {tensor}: {one_line(repr(failure))}")


class SessionError(TokenloomError):
    """A head's own decode failed. The `DecodeError` is its cause."""

    def __init__(self, action: str, cause: DecodeError) -> None:
        self.__cause__ = cause
        super().__init__(f"the head failed to {action}: {cause}")


class MtpSessionError(SessionError):
    pass


class Eagle3SessionError(SessionError):
    pass
