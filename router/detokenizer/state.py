"""What a detokenizer does with each message from its router. No I/O."""

from tokenloom.protocol.detokenizer_wire import (
    CloseStream,
    Decoded,
    MoveStream,
    OpenStream,
    StartOver,
    ToDetokenizer,
    Vocabulary,
)
from tokenloom.protocol.engine.outputs import BatchTokenIDOutSlim
from tokenloom.router.detokenizer.streams import Streams


class DetokenizerState:
    """A detokenizer's open streams, and how many frames it has decoded in the current epoch."""

    def __init__(self) -> None:
        self.streams = Streams()
        self._epoch = self._frames = 0

    def handle(self, message: ToDetokenizer) -> Decoded | None:
        """Applies a message from the router, and returns a reply only for a frame of tokens."""
        match message:
            case BatchTokenIDOutSlim():
                self._frames += 1
                decoded = self.streams.decode(message)
                decoded.epoch, decoded.frames = self._epoch, self._frames
                return decoded
            case OpenStream():
                self.streams.open(message)
            case MoveStream():
                self.streams.move(message.rid, message.new_rid, message.origin)
            case CloseStream():
                self.streams.close(message.rid)
            case Vocabulary():
                self.streams.learn(message)
            case StartOver():
                self.streams = Streams()
                self._epoch, self._frames = message.epoch, 0
        return None

    def sign_of_life(self) -> Decoded:
        """Returns an empty reply, which tells the router that this detokenizer is not stuck."""
        return Decoded([], [], [], self._epoch, self._frames)
