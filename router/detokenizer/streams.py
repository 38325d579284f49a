"""The open streams: frames in, each client's chunks out. No I/O."""

from collections import defaultdict

from tokenloom.protocol.client_wire import Chunk, Chunks, Failure, Origin
from tokenloom.protocol.codec import encode
from tokenloom.protocol.detokenizer_wire import Decoded, OpenStream, Vocabulary
from tokenloom.protocol.engine.outputs import BatchTokenIDOutSlim, FinishDetails, RequestOutput
from tokenloom.protocol.request_ids import log_request
from tokenloom.router.detokenizer.decoders import (
    SequenceDecoder,
    Stops,
    StopSequenceDecoder,
)

_ABORT = FinishDetails("abort")


class _Stream:
    __slots__ = (
        "_prompt_tokens",
        "_size",
        "call_id",
        "client",
        "decoder",
        "index",
        "origin",
        "tokens",
    )

    def __init__(self, opening: OpenStream, decoder: StopSequenceDecoder, size: int) -> None:
        self.client, self.call_id, self.index = opening.client, opening.call_id, opening.index
        self.decoder = decoder
        self.tokens = 0
        self._prompt_tokens = opening.prompt_tokens
        self._size = size
        self.origin: Origin | None = None  # until the client has been told
        self.advance(opening.delivered, 0)  # which leaves it holding back what it held before
        self.origin = opening.origin

    def advance(self, ids: list[int], cached_tokens: int) -> Chunk:
        """Decodes a row's tokens into the stream's next chunk.

        Tokens that the worker made after a stop string are dropped, and not counted.
        """
        decoder, text, count, details = self.decoder, "", 0, None
        if decoder.matched is not None:
            ids, details = [], FinishDetails.aborted("the resumed answer had ended already", 400)
        for token in ids:
            if not 0 <= token < self._size:
                reason = f"the worker sent token {token}, which is outside the vocabulary"
                details = FinishDetails.aborted(reason, 500)
                break
            text += decoder.decode(token)
            count += 1
            if decoder.matched is not None:
                details = FinishDetails("stop", matched=decoder.matched)
                break
        self.tokens += count
        chunk = Chunk(
            text, ids, self._prompt_tokens, self.tokens, cached_tokens, None, None, self.index
        )
        if self.origin:
            chunk.origin, self.origin = self.origin, None
        if details:
            chunk.token_ids, chunk.finish_reason = ids[:count], details.type
            chunk.finish_details = details
        return chunk

    def complete(self, chunk: Chunk, output: RequestOutput) -> None:
        """Adds to a chunk what most rows lack: an ending, logprobs and counts of drafts."""
        if output.finish_reason and not chunk.finish_reason:
            chunk.text += self.decoder.finish()
            chunk.finish_reason = output.finish_reason
            chunk.finish_details = output.finish_details or FinishDetails(output.finish_reason)
        kept = len(chunk.token_ids)
        chunk.output_token_logprobs = output.output_token_logprobs[:kept] or None
        if top := output.output_top_logprobs:
            chunk.output_top_logprobs = top[0][:kept], top[1][:kept]
        chunk.input_token_logprobs = output.input_token_logprobs
        chunk.input_top_logprobs = output.input_top_logprobs
        chunk.spec_verify_ct = output.spec_verify_ct or None
        chunk.accept_draft_tokens = output.accept_draft_tokens


class _Model:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.control_ids = frozenset(vocabulary.control_ids)
        self.plain_pieces = [
            b"" if token in self.control_ids else piece
            for token, piece in enumerate(vocabulary.pieces)
        ]


_UNKNOWN = _Model(Vocabulary([], [], [], adds_space=False))  # its streams fail at their first token


class Streams:
    """The open streams by request id, and the vocabularies that they are decoded with."""

    def __init__(self) -> None:
        self._models: dict[tuple[str, int], _Model] = {}  # by name and revision
        self._streams: dict[str, _Stream] = {}

    def __len__(self) -> int:
        return len(self._streams)

    def learn(self, vocabulary: Vocabulary) -> None:
        """Stores a model's vocabulary, or forgets the model if the vocabulary has no pieces."""
        key = vocabulary.model, vocabulary.revision
        if vocabulary.pieces:
            self._models[key] = _Model(vocabulary)
        else:
            self._models.pop(key, None)

    def open(self, opening: OpenStream) -> None:
        """Starts a stream with its stops, and replays any tokens that its client already has."""
        name = opening.model or (opening.origin.model if opening.origin else "")
        model = self._models.get((name, opening.revision), _UNKNOWN)
        vocabulary = model.vocabulary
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
            model.plain_pieces if opening.skip_special_tokens else vocabulary.pieces,
            # After ordinary text a leading space is real. After a marker it is the dummy one.
            strip_space=vocabulary.adds_space and opening.last_prompt_token in model.control_ids,
        )
        self._streams[opening.rid] = _Stream(
            opening, StopSequenceDecoder(decoder, stops), len(vocabulary.pieces)
        )

    def move(self, rid: str, new_rid: str, origin: Origin | None) -> None:
        """Gives an open stream a new request id, and the origin that its next chunk reports."""
        if stream := self._streams.pop(rid, None):
            self._streams[new_rid], stream.origin = stream, origin

    def close(self, rid: str) -> None:
        """Forgets a stream, if it is open, without sending its client anything."""
        self._streams.pop(rid, None)

    def decode(self, frame: BatchTokenIDOutSlim) -> Decoded:
        """Turns a worker's frame into encoded messages for clients, and closes ended streams."""
        decoded = Decoded([], [], [])
        rows: defaultdict[bytes, list[tuple[int, Chunk]]] = defaultdict(list)
        failures = []
        frame.check_columns()
        has_extras, streams = frame.has_extras, self._streams
        columns = frame.rids, frame.output_ids, frame.finished_reasons, frame.cached_tokens
        for row, (rid, ids, reason, cached) in enumerate(zip(*columns, strict=True)):
            stream = streams.get(rid)
            if stream is None:  # it has stopped, or belongs to another detokenizer
                continue
            chunk = stream.advance(ids, cached)
            if reason or has_extras:
                stream.complete(chunk, RequestOutput(frame, row))
            if chunk.finish_reason is None:
                rows[stream.client].append((stream.call_id, chunk))
                continue
            del self._streams[rid]
            log_request("decoded", rid, reason=chunk.finish_reason, tokens=stream.tokens)
            if chunk.finish_reason == "abort":
                failure = Failure.of(stream.call_id, (chunk.finish_details or _ABORT).error())
                failures.append((stream.client, encode(failure)))
                decoded.failed.append(rid)
                chunk.finish_reason = chunk.finish_details = None
                if not (chunk.text or chunk.token_ids):
                    continue
            else:
                decoded.finished.append(rid)
            rows[stream.client].append((stream.call_id, chunk))
        decoded.deliveries = [(client, encode(Chunks(chunks))) for client, chunks in rows.items()]
        decoded.deliveries += failures
        return decoded
