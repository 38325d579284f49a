"""Text and chat messages to ids: one BOS, and no control token that the template did not write."""

import re
import secrets
from functools import cache
from typing import Any

from tokenloom.models.tokenizer import Tokenizer
from tokenloom.protocol.client_wire import ChatPrompt, TextPrompt
from tokenloom.router.tokenizer.messages import normalise
from tokenloom.router.tokenizer.template import ChatTemplate


class PromptEncoder:
    """Turns one model's prompts into token ids. A chat message cannot spell a control token."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._template = self._compile(tokenizer.chat_template)
        self._controls = {self._spell(token): token for token in tokenizer.control_ids}
        self._controls.pop("", None)
        longest_first = sorted(self._controls, key=len, reverse=True)
        spellings = "|".join(map(re.escape, longest_first)) or "(?!)"
        self._control = re.compile(f"({spellings})")
        self._control_start = re.compile(f"(?={spellings}).", re.DOTALL)
        self._beginnings = {text[:end] for text in self._controls for end in range(1, len(text))}
        self._longest = max(map(len, self._controls), default=0)
        # Put inside a spelling, this keeps it from being recognised. No message can guess it.
        self._wedge = f"~{secrets.randbits(96)}~"

    def encode(self, prompt: TextPrompt | ChatPrompt, template: str | None = None) -> list[int]:
        """Returns the prompt's ids, starting with BOS if the model wants one.

        A chat is rendered with `template`, or else with the model's own. In a text prompt, control
        spellings do become control tokens.
        """
        tokenizer = self._tokenizer
        if isinstance(prompt, TextPrompt):
            ids = tokenizer.encode(prompt.text, parse_control=True)
        else:
            template = template or tokenizer.chat_template
            if template != self._template.source:
                self._template = self._compile(template)
            given = [normalise(prompt.messages), prompt.tools, prompt.template_args]
            ids = self._encode_chat(self._template.render(*self._disarm(given)))
        if tokenizer.adds_bos and tokenizer.bos_id is not None and ids[:1] != [tokenizer.bos_id]:
            ids.insert(0, tokenizer.bos_id)
        return ids

    def _compile(self, source: str | None) -> ChatTemplate:
        tokenizer = self._tokenizer
        return ChatTemplate(source, self._spell(tokenizer.bos_id), self._spell(tokenizer.eos_id))

    def _spell(self, token: int | None) -> str:
        return "" if token is None else self._tokenizer.pieces[token].decode(errors="replace")

    def _disarm(self, value: Any) -> Any:
        """Breaks up every control token's spelling with the wedge, in every string of `value`."""
        match value:
            case str():
                if self._control.search(value):
                    value = self._control_start.sub(rf"\g<0>{self._wedge}", value)
                return self._disarm_ending(value)
            case list():
                return [self._disarm(item) for item in value]
            case dict():
                return {self._disarm(key): self._disarm(item) for key, item in value.items()}
        return value

    def _disarm_ending(self, text: str) -> str:
        """Adds the wedge to text that ends in the beginning of a control token's spelling.

        Otherwise whatever the template puts next could complete the spelling.
        """
        body = text.rstrip()
        sizes = range(1, min(len(body), self._longest) + 1)
        if any(body[-size:] in self._beginnings for size in sizes):
            return body + self._wedge + text[len(body) :]
        return text

    def _encode_chat(self, text: str) -> list[int]:
        encode = self._tokenizer.encode
        if self._wedge not in text:
            return encode(text, True)
        ids = []
        swallows = cache(lambda spaced: encode(spaced, True) == encode(spaced.strip(" "), True))
        parts = self._control.split(text)  # text, marker, text, ..., text
        for index in range(0, len(parts), 2):
            part = parts[index].replace(self._wedge, "")
            before = parts[index - 1] if index else ""
            after = parts[index + 1] if index + 1 < len(parts) else ""
            # Some markers swallow the white space beside them.
            if before and swallows(f"{before} "):
                part = part.lstrip()
            if after and swallows(f" {after}"):
                part = part.rstrip()
            ids += encode(part, False)
            if after:
                ids.append(self._controls[after])
        return ids
