"""Sequence decoders: one token in, one output out, with constant work per token."""

from codecs import utf_8_decode
from collections.abc import Sequence

from msgspec import Struct

from tokenloom.protocol.errors import TokenloomError
from tokenloom.protocol.validation import check_stop_strings


class Text(Struct, frozen=True):
    """Text that a decoder releases for good. It may still be holding more back."""

    text: str


class Held(Struct, frozen=True):
    """The output of a token that releases no text.

    The cause is a partial stop string, a partial character or an empty piece.
    """


class Stopped(Struct, frozen=True):
    """The output of a token that ends the sequence and releases no text."""


class StoppedWithText(Struct, frozen=True):
    """The output of a token that ends the sequence and releases its last text."""

    text: str


class SequenceEnded(TokenloomError):
    """Raised when a decoder is given a token after its sequence has ended."""

    def __init__(self) -> None:
        super().__init__("the sequence has ended; drop late tokens before the decoder")


class Stops(Struct, frozen=True, kw_only=True):
    """The token ids and strings that end a sequence.

    A visible stop is part of the output, and a hidden one is not.
    """

    hidden_ids: frozenset[int] = frozenset()
    visible_ids: frozenset[int] = frozenset()
    hidden_strings: tuple[str, ...] = ()
    visible_strings: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        check_stop_strings([*self.hidden_strings, *self.visible_strings])


_HELD = Held()


class SequenceDecoder:
    """Decodes token ids into whole characters. Invalid bytes become U+FFFD."""

    def __init__(self, pieces: Sequence[bytes], strip_space: bool = False) -> None:
        """Starts a sequence. `strip_space` removes the tokenizer's dummy space from its start."""
        self._pieces = pieces
        self._strip_space = strip_space
        self._partial = b""
        self.ended = False

    def append(self, token: int) -> Text | Held:
        """Adds a token, and returns the characters that it completes, or `Held` if none."""
        text = self.decode(token)
        return Text(text) if text else _HELD

    def decode(self, token: int) -> str:
        """Adds a token as `append` does, but returns a plain string, which may be empty."""
        if self.ended:
            raise SequenceEnded
        piece = self._pieces[token]
        if self._strip_space and piece:
            piece = piece.removeprefix(b" ")
            self._strip_space = False
        data = self._partial + piece
        text, used = utf_8_decode(data, "replace", False)
        self._partial = data[used:]
        return text

    def finish(self) -> str:
        """Ends the sequence, and returns any partial character as U+FFFD."""
        self.ended = True
        partial, self._partial = self._partial, b""
        return partial.decode(errors="replace")


class StopSequenceDecoder:
    """Ends the text at the first stop, and holds back only what could still become one."""

    def __init__(self, decoder: SequenceDecoder, stops: Stops) -> None:
        self._decoder = decoder
        self._stops = stops
        # In order of precedence between matches that end together: hidden, then longest.
        self._strings = [
            (string, visible)
            for visible, strings in ((False, stops.hidden_strings), (True, stops.visible_strings))
            for string in sorted(strings, key=len, reverse=True)
        ]
        self._initials = {string[0] for string, _ in self._strings}
        self._held = ""
        self.matched: int | str | None = None

    def append(self, token: int) -> Text | Held | Stopped | StoppedWithText:
        """Adds a token, and returns the text that it releases and whether it ends the sequence."""
        text = self.decode(token)
        if self.matched is None:
            return Text(text) if text else _HELD
        return StoppedWithText(text) if text else Stopped()

    def decode(self, token: int) -> str:
        """Adds a token as `append` does, but returns a plain string. A stop sets `matched`."""
        if token in self._stops.hidden_ids and not self._decoder.ended:
            self.matched = token
            return self.finish()
        new = self._decoder.decode(token)
        if token in self._stops.visible_ids:
            self._held += new
            self.matched = token
            return self.finish()
        if not self._strings:
            return new

        text = self._held + new
        if match := self._first_match(text):
            self.matched, cut = match
            self.finish()
            return text[:cut]
        cut = self._start_of_partial_match(text)
        self._held = text[cut:]
        return text[:cut]

    def finish(self) -> str:
        """Ends the sequence without a stop, and returns whatever is held."""
        held, self._held = self._held, ""
        return held + self._decoder.finish()

    def _first_match(self, text: str) -> tuple[str, int] | None:
        """Returns the stop string that ends first, and where it cuts the text."""
        match = None
        search_end = len(text)
        for string, visible in self._strings:
            start = text.find(string, 0, search_end)
            if start >= 0:
                end = start + len(string)
                match = string, end if visible else start
                search_end = end - 1
        return match

    def _start_of_partial_match(self, text: str) -> int:
        # A position that fails here is released, so none is ruled out twice.
        for start, character in enumerate(text):
            if character in self._initials:
                suffix = text[start:]
                if any(string.startswith(suffix) for string, _ in self._strings):
                    return start
        return len(text)
