"""Text and chat messages to ids: one BOS, and no marker that the template did not write."""

from functools import cached_property, lru_cache
from typing import NamedTuple

from tokenloom.models.template_program import DEFAULT_TEMPLATE, BrokenTemplate, TemplateProgram
from tokenloom.models.tokenizer import Tokenizer
from tokenloom.protocol import limits
from tokenloom.protocol.chat_format import ChatFormat, FormatName
from tokenloom.protocol.client_wire import ChatPrompt, InfillPrompt
from tokenloom.protocol.errors import InvalidRequest
from tokenloom.router.chat.contents import IMAGE_PLACE
from tokenloom.router.chat.formats import USUAL_REASONING
from tokenloom.router.chat.markers import all_markers
from tokenloom.router.chat.prefill import read_prefill
from tokenloom.router.tokenizer.first_release import tool_format
from tokenloom.router.tokenizer.guard import MarkerGuard
from tokenloom.router.tokenizer.history import RESULT_TAGS
from tokenloom.router.tokenizer.infill import InfillEncoder
from tokenloom.router.tokenizer.messages import normalise
from tokenloom.router.tokenizer.prefill_writer import ENDING
from tokenloom.router.tokenizer.template import ChatTemplate

_FIX = "start its workers with --chat-template, and a Jinja file or a name such as chatml"


class EncodedChat(NamedTuple):
    """A chat's token ids, the format of its answer, and the last of the prompt's text.

    The `ending` stops short of the reasoning or the text that the answer continues.
    """

    ids: list[int]
    format: ChatFormat
    ending: str
    images: tuple[tuple[int, int], ...] = ()  # the number of each, and the ids before it


class PromptEncoder:
    """Turns one model's prompts into token ids. A chat message cannot spell a marker."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._studied = lru_cache(4 * limits.MAX_REVISIONS)(self._study)

    def encode_text(self, text: str, parse_control: bool = True) -> list[int]:
        """Returns the ids of a text prompt. With `parse_control`, it may spell control tokens."""
        return self._with_bos(self._tokenizer.encode(text, parse_control))

    def encode_infill(self, prompt: InfillPrompt) -> list[int]:
        """Returns the ids that ask the model to fill in a gap. Raises `InvalidRequest`."""
        return self._infill.encode(prompt)

    def encode_chat(
        self, prompt: ChatPrompt, source: str | None = None, name: FormatName | None = None
    ) -> EncodedChat:
        """Renders a chat with the template `source`, or else the model's own, and tokenizes it.

        `name` is a format to use instead of the template's. Raises `InvalidRequest`.
        """
        if not prompt.reads_any_format:
            name = tool_format(source or self._tokenizer.chat_template, name)
        template, guard = self._studied(self._source(source, bool(prompt.tools)), name)
        prefill = read_prefill(prompt, template.format)
        history, arguments = prompt.messages, prompt.template_args or {}
        if prompt.continues:
            history = history[:-1] or [{"role": "user", "content": ""}]
            arguments = arguments | {"add_generation_prompt": True}
        messages = normalise(history, [*filter(None, [template.format.reasoning])])
        text, begun = template.render(*guard.disarm([messages, prompt.tools, arguments])), ""
        if prefill.markers or prefill.text:
            prefill = prefill._replace(thought=guard.disarm(prefill.thought))
            text = template.prefill_writer.lead_in(text, prefill)
            begun = prefill.thought if prefill.is_reasoning else guard.disarm(prefill.text)
        first, *rest = IMAGE_PLACE.split(text + begun)  # then a number, a text, and so on
        ids, images = self._with_bos(guard.encode(first)), []
        for number, following in zip(rest[::2], rest[1::2], strict=True):
            images.append((int(number), len(ids)))
            ids += guard.encode(following)
        return EncodedChat(ids, template.format, text[-ENDING:], tuple(images))

    def template(
        self, source: str | None, name: FormatName | None, has_tools: bool
    ) -> ChatTemplate:
        """Returns the template that such chats get. Raises `InvalidRequest` if it cannot work."""
        return self._studied(self._source(source, has_tools), name)[0]

    def own_template_problem(self) -> str:
        """Says what is wrong with the model's own template, and the fix, if anything is."""
        try:
            self.template(None, None, has_tools=False)
        except InvalidRequest as error:
            return str(error)
        if self._tokenizer.chat_template or self._tokenizer.tool_template:
            return self._tool_template[1]
        return f"the model has no chat template, so its chats are in ChatML; for another, {_FIX}"

    @cached_property
    def _infill(self) -> InfillEncoder:
        return InfillEncoder(self._tokenizer)

    @cached_property
    def _tool_template(self) -> tuple[str | None, str]:
        """The model's template for chats with tools, if it has one that works, or why not."""
        try:
            if source := self._tokenizer.tool_template:
                TemplateProgram(source)
        except BrokenTemplate as error:
            return None, f"the model's tool_use template is not used, because {error}"
        return source, ""

    def _source(self, given: str | None, has_tools: bool) -> str:
        own, (for_tools, _) = self._tokenizer.chat_template, self._tool_template
        if given and given != own:
            return given
        if for_tools and (has_tools or (own or DEFAULT_TEMPLATE) == DEFAULT_TEMPLATE):
            return for_tools
        return own or DEFAULT_TEMPLATE

    def _study(self, source: str, name: FormatName | None) -> tuple[ChatTemplate, MarkerGuard]:
        tokenizer = self._tokenizer
        try:
            program = TemplateProgram(
                source, tokenizer.spell(tokenizer.bos_id), tokenizer.spell(tokenizer.eos_id)
            )
        except BrokenTemplate as error:
            raise InvalidRequest(
                f"the model's chat template cannot work: {error}; {_FIX}"
            ) from None
        template = ChatTemplate(program, list(map(tokenizer.spell, tokenizer.end_ids)), name)
        ours = all_markers((template.format, USUAL_REASONING, RESULT_TAGS))
        return template, MarkerGuard(tokenizer, "\n".join([source, template.samples(), *ours]))

    def _with_bos(self, ids: list[int]) -> list[int]:
        bos = self._tokenizer.bos_id
        if self._tokenizer.adds_bos and bos is not None and ids[:1] != [bos]:
            ids.insert(0, bos)
        return ids
