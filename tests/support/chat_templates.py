"""llama.cpp's chat templates, on its vocabularies with every template's markers added."""

import json
import re
from functools import cache
from itertools import takewhile

import gguf

from tokenloom.models.llama.vocabulary import LlamaTokenizer
from tokenloom.protocol.client_wire import Chunk
from tokenloom.protocol.model_info import ModelInfo
from tokenloom.router.chat.decoder import ChatDecoder
from tokenloom.router.chat.events import ChatStart
from tokenloom.router.chat.plan import ChatPlan, find_open_reasoning
from tokenloom.router.client.chat_reply import join_events
from tokenloom.router.client.options import make_chat_call
from tokenloom.router.tokenizer.encoder import PromptEncoder

# Byte-level BPE and SentencePiece, with markers of either special type.
VOCABULARIES = [("gpt-2", "CONTROL"), ("llama-spm", "USER_DEFINED")]
# The tokens with which the models of these templates end an answer.
ENDS = [
    *("</s>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|END_OF_TURN_TOKEN|>", "<seed:eos>"),
    *("<|end_of_text|>", "<｜end▁of▁sentence｜>", "<|return|>", "<|call|>", "<end_of_turn>"),  # noqa: RUF001
    *("<turn|>", "<|tool_response>", "[e~[", "<end_of_sentence>", "<|end_of_msg|>", "<|eot|>"),
    *("<|calls|>", "<|ifm|im_end|>", "<SPECIAL_12>", "<|role_end|>", "<|assistant_end|>"),
    *("</assistant>", "<|endoftext|>"),
    *("<|content_model_end_sampling|>", "<｜hy_eos:opensource｜>"),  # noqa: RUF001
]
# Tokens that are no tags, and tags that a template puts together from parts.
_ODD_MARKERS = ["｜DSML｜", "]<]minimax[>[", "]~b]", "<ifm|think>", "</ifm|think>"]  # noqa: RUF001
_ODD_MARKERS += [f"<{end}think:opensource>" for end in ("", "/")]
_TAG = re.compile(r"<[\w/|:▁\"\uff5c]{3,}>|\[/?[A-Z_]{4,}\]")


def read_templates(folder):
    """The source of each template for chats, by its name. The others are for speech."""
    paths = sorted(folder.glob("*.jinja"))
    return {p.stem: p.read_text() for p in paths if not p.stem.endswith(("-tts", "-ASR"))}


def markers_of(sources):
    tags = {tag for source in sources for tag in _TAG.findall(source) if "DSML" not in tag}
    return sorted({*tags, *ENDS, *_ODD_MARKERS} - {"<item>", "</item>"})


def with_markers(vocabulary_file, markers, kind, path, adds_space=False):
    """A tokenizer for one of llama.cpp's vocabularies, with the markers as tokens of one type."""
    fields = gguf.GGUFReader(vocabulary_file).fields
    values = {name: f.contents() for name, f in fields.items() if not name.startswith("GGUF.")}
    tokens = values["tokenizer.ggml.tokens"]
    added = sorted(set(markers).difference(tokens))
    tokens += added
    values["tokenizer.ggml.token_type"] += [int(kind)] * len(added)
    values.get("tokenizer.ggml.scores", []).extend([0.0] * len(added))
    writer = gguf.GGUFWriter(path, values.pop("general.architecture"))
    for name, value in values.items():
        writer.add_key_value(name, value, *fields[name].types)
    writer.add_add_space_prefix(adds_space)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    tokenizer = LlamaTokenizer.from_gguf(path.read_bytes())
    tokenizer.end_ids = [tokens.index(end) for end in ENDS]
    return tokenizer


class Served:
    """What the router and the client do with a chat, for one template on one vocabulary."""

    def __init__(self, source, tokenizer):
        self.source, self.tokenizer = source, tokenizer
        self.encoder, self.model = PromptEncoder(tokenizer), _describe(tokenizer)
        self.template = self.encoder.template(source, None, has_tools=True)

    def encode(self, messages, **options):
        prompt = make_chat_call(messages, None, options, stream=True).prompt.prompt
        return self.encoder.encode_chat(prompt, self.source)

    def prompt(self, messages, **options):
        return self.model.decode(self.encode(messages, **options).ids)

    def plan(self, messages, **options):
        """The plan for a chat, and the options that its worker gets."""
        call = make_chat_call(messages, None, options, stream=True)
        _, chat_format, ending, _ = self.encode(messages, **options)
        opened, controls = find_open_reasoning(chat_format, ending), self.model.control_spellings
        plan = ChatPlan(call.prompt, call.read_options()[1], chat_format, opened, controls)
        return plan, plan.final_options(ending)

    def tokens(self, text):
        """The tokens in which a model would write this, up to its first end token."""
        ids, ends = self.tokenizer.encode(text, True), self.tokenizer.end_ids
        return list(takewhile(lambda token: token not in ends, ids))

    def reply(self, plan, options, ids, finish_reason="stop"):
        """The client's reply when a worker generates these tokens, one to a chunk."""
        decoder, events, held = ChatDecoder(plan, self.model), [ChatStart(self.model)], b""
        for token in ids:
            if not (options.skip_special_tokens and token in self.model.control_ids):
                held += self.tokenizer.pieces[token]
            if not (text := held.decode(errors="replace")).endswith("\ufffd"):
                events += decoder.feed(Chunk(text, [token], 1, 1))
                held = b""
        events += decoder.feed(Chunk("", [], 1, 1, finish_reason=finish_reason))
        return join_events(events, None)


def calls_of(reply):
    return [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]


def shared_start(first, second):
    """What two texts begin with, without half a tag."""
    size = sum(1 for _ in takewhile(bool, map(str.__eq__, first, second)))
    return re.sub(r"[<\[][^<>\[\]\s]*\Z", "", first[:size])


@cache
def _describe(tokenizer):
    controls = frozenset(tokenizer.control_ids)
    return ModelInfo("m", "f", 0, "hermes", tokenizer.pieces, controls, False, None, None, None)
