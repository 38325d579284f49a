import pytest
from msgspec.msgpack import decode as untyped

from tests.support.golden import golden
from tokenloom.protocol.codec import (
    Decoder,
    decode_abort,
    decode_control,
    decode_output,
    decode_request,
    encode,
    skim_output,
)
from tokenloom.protocol.engine import control
from tokenloom.protocol.engine.handshake import EngineStatus, HandshakeInit, ReadyResponse
from tokenloom.protocol.engine.outputs import BatchTokenIDOutSlim, FinishDetails, RequestOutput
from tokenloom.protocol.engine.requests import MessageType, SamplingParams
from tokenloom.protocol.errors import MalformedFrame, RaggedColumns

OLDEST = ["BatchTokenIDOutSlim", ["a"], [[5]], [""], [3], [1], [0], [[]], [[]]]


@pytest.mark.parametrize(
    ("name", "decode"),
    [
        ("handshake_hello", Decoder(EngineStatus)),
        ("handshake_init", Decoder(HandshakeInit)),
        ("handshake_ready_response", Decoder(ReadyResponse)),
        ("output_slim_tail", decode_output),
        ("output_slim_tail", skim_output),
        ("control_output_flush", decode_output),
    ],
)
def test_golden_single_frames_encode_to_the_same_bytes(name, decode):
    (frame,) = golden(name)
    assert encode(decode(frame)) == frame


@pytest.mark.parametrize(
    ("name", "kind", "decode"),
    [
        ("generate_minimal", MessageType.ADD, decode_request),
        ("generate_text", MessageType.ADD, decode_request),
        ("generate_multimodal", MessageType.ADD, decode_request),
        ("abort", MessageType.ABORT, decode_abort),
        ("control_pause", MessageType.CONTROL, decode_control),
    ],
)
def test_golden_inputs_encode_to_the_same_bytes(name, kind, decode):
    type_byte, payload, *_ = golden(name)
    assert type_byte == kind
    assert encode(decode(payload)) == payload


def test_golden_request_puts_each_value_in_its_field():
    request = decode_request(golden("generate_text")[1])
    assert (request.rid, request.input_text, request.input_ids[0]) == (
        "r-text",
        "héllo wörld",
        151644,
    )
    assert (request.logprob_start_len, request.top_logprobs_num) == (3, 2)
    assert (request.bootstrap_port, request.validation_error) == (8998, "rejected")
    params = request.sampling_params
    assert (params.temperature, params.top_p, params.top_k, params.min_p) == (0.7, 0.9, 20, 0.05)
    assert (params.frequency_penalty, params.presence_penalty) == (0.1, -0.2)
    assert (params.regex, params.thinking_budget, params.stream_interval) == ("[a-z]+", 128, 4)
    assert (params.logit_bias, params.seed, params.n) == ({"42": -1.5}, 3568737799, 3)
    assert decode_request(golden("generate_minimal")[1]).sampling_params == SamplingParams(
        top_k=2**30
    )


def test_golden_control_calls():
    assert decode_control(golden("control_pause")[1]) == control.PauseSchedulerReqInput(mode="wait")
    unknown = decode_control(golden("control_update_distributed")[1])
    assert unknown == control.UnknownControl("UpdateWeightsFromDistributedReqInput")


def test_golden_rows():
    first, second = decode_output(golden("output_slim_tail")[0]).outputs()
    assert {name: getattr(first, name) for name in RequestOutput.FIELDS} == {
        "rid": "a",
        "output_ids": [7],
        "finish_reason": "stop",
        "prompt_tokens": 3,
        "completion_tokens": 1,
        "cached_tokens": 0,
        "output_token_logprobs": [-0.25],
        "finish_details": FinishDetails("stop", matched=7),
        "spec_verify_ct": 2,
        "accept_draft_tokens": 1.5,
        "input_token_logprobs": ([None, -1.0, -2.5], [1, 2, 3]),
        "input_top_logprobs": ([None, [-0.5, -1.0], [-0.75, -2.5]], [None, [9, 2], [4, 3]]),
        "output_top_logprobs": ([[-0.25, -3.0]], [[7, 1]]),
    }
    assert second.finish_details.status_code == 400
    assert second.input_token_logprobs is second.output_top_logprobs is None


def test_golden_older_and_newer_frames():
    (oldest,) = golden("output_slim_prefix9")
    assert untyped(encode(decode_output(oldest)))[:9] == untyped(oldest)
    (newer,) = golden("output_slim_timing")
    assert decode_output(newer) == decode_output(golden("output_slim_tail")[0])


@pytest.mark.parametrize("length", [9, 10, 14, 23, 29, 30])
def test_frames_of_every_known_length_decode(length):
    frame = (OLDEST + [0] * 5 + [[]] * 9 + [{"new": 1}] * 7)[:length]
    (row,) = decode_output(encode(frame)).outputs()
    assert (row.rid, row.output_ids, row.finish_reason) == ("a", [5], None)
    assert [getattr(row, name) for name in RequestOutput.FIELDS[-6:]] == [None] * 6


def test_shorter_and_longer_requests_decode():
    shortest = ["TokenizedGenerateReqInput", "r", None, None, [1], [8]]
    request = decode_request(encode(shortest))
    assert (request.sampling_params, request.stream) == (SamplingParams(max_new_tokens=8), False)
    longer = [*untyped(encode(request)), "new"]
    longer[5].append("new")
    assert decode_request(encode(longer)) == request


@pytest.mark.parametrize("decode", [decode_output, skim_output])
@pytest.mark.parametrize("column", [*range(2, 9), *range(14, 23)])
def test_any_ragged_column_is_a_typed_error(column, decode):
    frame = untyped(encode(decode_output(encode(OLDEST))))
    frame[column] = frame[column] * 2 or [{14: None, 15: 0, 16: None}.get(column, [])] * 2
    with pytest.raises(RaggedColumns, match=BatchTokenIDOutSlim.__struct_fields__[column - 1]):
        decode(encode(frame))


def test_values_without_ids_are_ragged():
    frame = decode_output(encode(OLDEST))
    frame.input_token_logprobs_val = [[None]]
    with pytest.raises(RaggedColumns):
        frame.outputs()


def test_rows_compare_by_value_and_show_it():
    frame = BatchTokenIDOutSlim.empty()
    for rid in "bab":
        frame.add_row(rid, [5], None, 3, 1)
    rows = frame.outputs()
    assert rows[0] == rows[2] != rows[1] == decode_output(encode(OLDEST)).outputs()[0]
    assert repr(rows[1]).startswith("RequestOutput(rid='a', output_ids=[5], prompt_tokens=3,")
    assert rows[1].output_ids is frame.output_ids[1]


@pytest.mark.parametrize("payload", [b"", b"\xc1", encode(OLDEST[:5]), encode(OLDEST)[:-1]])
def test_broken_bytes_are_a_typed_error(payload):
    with pytest.raises(MalformedFrame):
        decode_output(payload)
