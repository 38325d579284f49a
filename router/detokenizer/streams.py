"""The detokenizer's state: frames in, each client's chunks out. No I/O."""

from collections import defaultdict

from tokenloom.protocol.client_wire import Chunk, Chunks, Failure
from tokenloom.protocol.codec import encode
from tokenloom.protocol.detokenizer_wire import Decoded, OpenStream, Vocabulary
from tokenloom.protocol.outputs import BatchTokenIDOutSlim, FinishDetails, RequestOutput
from tokenloom.router.detokenizer.decoders import (
    SequenceDecoder,
    Stopped,
    StoppedWithText,
    Stops,
    StopSequenceDecoder,
    Text,
)

_ABORT = FinishDetails("abort")


class _Stream:
    __slots__ = ("decoder", "opening", "tokens")

    def __init__(self, opening: OpenStream, decoder: StopSequenceDecoder) -> None:
        self.opening = opening
        self.decoder = decoder
        self.tokens = 0

    def advance(self, output: RequestOutput, has_extras: bool) -> Chunk:
        """Tokens that the worker made after a stop string are dropped, and not counted."""
        ids = output.output_ids
        text = ""
        reason, details = output.finish_reason, None
        for count, token in enumerate(ids, 1):
            result = self.decoder.append(token)
            if isinstance(result, Text):
                text += result.text
            elif isinstance(result, Stopped | StoppedWithText):
                text += result.text if isinstance(result, StoppedWithText) else ""
                reason, details = "stop", FinishDetails("stop", matched=self.decoder.matched)
                ids = ids[:count]
                break
        if reason and not details:
            text += self.decoder.finish()
            details = output.finish_details or FinishDetails(reason)
        self.tokens += len(ids)
        chunk = Chunk(
            text,
            ids,
            output.prompt_tokens,
            self.tokens,
            output.cached_tokens,
            reason,
            details,
            self.opening.index,
        )
        if has_extras:
            _copy_extras(output, chunk)
        return chunk


class Streams:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._control_ids = frozenset(vocabulary.control_ids)
        self._plain_pieces = [
            b"" if token in self._control_ids else piece
            for token, piece in enumerate(vocabulary.pieces)
        ]
        self._streams: dict[str, _Stream] = {}

    def __len__(self) -> int:
        return len(self._streams)

    def open(self, opening: OpenStream) -> None:
        vocabulary = self._vocabulary
        ids = frozenset(opening.stop_token_ids)
        if not opening.ignore_eos:
            ids |= frozenset(vocabulary.end_ids)
        strings = tuple(opening.stop_strings)
        stops = (
            Stops(visible_ids=ids, visible_strings=strings)
            if opening.show_stop
            else Stops(hidden_ids=ids, hidden_strings=strings)
        )
        decoder = SequenceDecoder(
            self._plain_pieces if opening.skip_special_tokens else vocabulary.pieces,
            # After ordinary text a leading space is real. After a marker it is the dummy one.
            strip_space=vocabulary.adds_space and opening.last_prompt_token in self._control_ids,
        )
        self._streams[opening.rid] = _Stream(opening, StopSequenceDecoder(decoder, stops))

    def close(self, rid: str) -> None:
        self._streams.pop(rid, None)

    def decode(self, frame: BatchTokenIDOutSlim) -> Decoded:
        decoded = Decoded([], [], [])
        rows: defaultdict[bytes, list[tuple[int, Chunk]]] = defaultdict(list)
        failures = []
        has_extras = frame.has_extras
        for output in frame.outputs():
            rid = output.rid
            stream = self._streams.get(rid)
            if stream is None:  # it has stopped, or belongs to another detokenizer
                continue
            opening = stream.opening
            chunk = self._advance(stream, output, has_extras)
            if chunk.finish_reason is None:
                rows[opening.client].append((opening.call_id, chunk))
                continue
            del self._streams[rid]
            if chunk.finish_reason == "abort":
                failure = Failure.of(opening.call_id, (chunk.finish_details or _ABORT).error())
                failures.append((opening.client, encode(failure)))
                decoded.failed.append(rid)
                chunk.finish_reason = chunk.finish_details = None
                if not (chunk.text or chunk.token_ids):
                    continue
            else:
                decoded.finished.append(rid)
            rows[opening.client].append((opening.call_id, chunk))
        decoded.deliveries = [(client, encode(Chunks(chunks))) for client, chunks in rows.items()]
        decoded.deliveries += failures
        return decoded

    def _advance(self, stream: _Stream, output: RequestOutput, has_extras: bool) -> Chunk:
        size = len(self._plain_pieces)
        for token in output.output_ids:
            if not 0 <= token < size:
                reason = f"the worker sent token {token}, which is outside the vocabulary"
                return Chunk(
                    "", [], 0, stream.tokens, 0, "abort", FinishDetails.aborted(reason, 500)
                )
        return stream.advance(output, has_extras)


def _copy_extras(output: RequestOutput, chunk: Chunk) -> None:
    kept = len(chunk.token_ids)
    chunk.output_token_logprobs = output.output_token_logprobs[:kept] or None
    if top := output.output_top_logprobs:
        chunk.output_top_logprobs = top[0][:kept], top[1][:kept]
    chunk.input_token_logprobs = output.input_token_logprobs
    chunk.input_top_logprobs = output.input_top_logprobs
    chunk.spec_verify_ct = output.spec_verify_ct or None
    chunk.accept_draft_tokens = output.accept_draft_tokens
