"""Between the router and a detokenizer, which also gets the workers' frames unchanged."""

from tokenloom.protocol.chat_format import FormatName
from tokenloom.protocol.client_wire import Message, Origin
from tokenloom.protocol.engine.outputs import BatchTokenIDOutSlim

VERSION = 3


class DetokenizerHello(Message):
    """Offers a detokenizer to the router, which answers with `StartOver`."""

    version: int = 1  # from 2 on, it keeps a vocabulary for each revision of a model


class Vocabulary(Message):
    """All that is needed to turn a model's ids into text. Without pieces: forget the model."""

    pieces: list[bytes]
    control_ids: list[int]
    end_ids: list[int]  # the model's whole end-of-generation set
    adds_space: bool  # the tokenizer puts a dummy space before text, as SentencePiece does
    model: str = ""
    # The next three are for the router, which describes the model to its clients.
    chat_template: str | None = None
    bos_id: int | None = None
    eos_id: int | None = None
    revision: int = 0  # the router's number for it
    template_problem: str = ""  # with the fix, for the router's log
    chat_format: FormatName | None = None  # from the router's --chat-format


class OpenStream(Message):
    """Starts decoding the rows with this id, after the tokens that were delivered already."""

    rid: str
    client: bytes
    call_id: int
    index: int
    last_prompt_token: int
    stop_strings: list[str]
    stop_token_ids: list[int]
    ignore_eos: bool
    show_stop: bool
    skip_special_tokens: bool
    prompt_tokens: int
    delivered: list[int]  # tokens whose text the client has
    origin: Origin | None = None
    revision: int = 0  # of its `Vocabulary`
    model: str = ""  # of that too, since `origin` may name an adapter; read from version 3 on


class MoveStream(Message):
    """Gives a stream's rows another id. Late ones with the old id do not count."""

    rid: str
    new_rid: str
    origin: Origin | None = None


class StartOver(Message):
    """Has a detokenizer forget all streams and vocabularies, and count frames from zero."""

    epoch: int


class CloseStream(Message):
    """Has a detokenizer forget a stream that it has not ended by itself."""

    rid: str


class Decoded(Message):
    """Encoded messages for the router to pass on, by client, and the streams that they end."""

    deliveries: list[tuple[bytes, bytes]]
    finished: list[str]
    failed: list[str]
    epoch: int = 0
    frames: int = 0  # dealt with so far, so that the router can let go of them


FromDetokenizer = DetokenizerHello | Decoded
Order = Vocabulary | StartOver | OpenStream | MoveStream | CloseStream
ToDetokenizer = Order | BatchTokenIDOutSlim
