"""How a decode step can fail."""

from tokenloom.protocol.errors import TokenloomError, one_line


class DecodeError(TokenloomError):
    """A failure to decode a batch.

    `code` is what `llama_decode` returned or would have; from -4 down they are ours.
    """

    code: int


class NoKvCacheSlot(DecodeError):
    """The KV cache has no room for the batch, which can be tried again once cells are freed."""

    code = 1

    def __init__(self) -> None:
        super().__init__("the KV cache has no room for the batch")


class NTokensZero(DecodeError):
    """The batch to decode has no tokens."""

    code = -1

    def __init__(self) -> None:
        super().__init__("the batch is empty")


class Unknown(DecodeError):
    """A decode failure that has no class of its own, with its code and any reason given."""

    def __init__(self, code: int, reason: str = "") -> None:
        self.code = code
        super().__init__(
            f"llama_decode failed with code {code}" + (f": {reason}" if reason else "")
        )


class VetoedByDecodeHook(DecodeError):
    """A plugin's `before_decode` or `after_decode` raised, which aborts the step's requests."""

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
    """The MTP head failed to draft or to follow the target."""


class Eagle3SessionError(SessionError):
    """The EAGLE-3 head failed to draft or to follow the target."""
