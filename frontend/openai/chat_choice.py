"""One answer of a chat, as a message or as deltas."""

import secrets

from tokenloom import ModelInfo
from tokenloom.frontend.openai import logprobs
from tokenloom.frontend.openai.answer_reader import AnswerReader
from tokenloom.frontend.openai.bodies import (
    Json,
)
from tokenloom.frontend.openai.exchange import Part


class ChatChoice:
    def __init__(
        self,
        model: ModelInfo,
        reader: AnswerReader,
        only_controls: set[str] | None,
        may_call_several: bool,
        wants_logprobs: bool,
    ) -> None:
        """With `only_controls`, any other control token is taken out of the text."""
        self._model = model
        self._reader = reader
        self._only_controls = only_controls
        self._may_call_several = may_call_several
        self._wants_logprobs = wants_logprobs
        self._calls = 0
        self._opening: Json = {"role": "assistant", "content": ""}

    def whole(self, answer: Part) -> Json:
        message = self._read(answer)
        for call in message.get("tool_calls", ()):
            del call["index"]
        if "tool_calls" in message:
            message["content"] = message["content"] or None
        return {"message": {**message, "refusal": None}, **self._beside(answer)}

    def delta(self, part: Part) -> Json | None:
        choice = {"delta": self._read(part), **self._beside(part)}
        return choice if any(choice.values()) else None

    def _read(self, part: Part) -> Json:
        message, self._opening = self._opening, {}
        for kind, text in self._reader.feed(self._text_of(part), bool(part.finish_reason)):
            if kind in ("content", "reasoning"):
                field = "content" if kind == "content" else "reasoning_content"
                message[field] = message.get(field, "") + text
                continue
            self._calls += kind == "call"
            if self._calls > 1 and not self._may_call_several:
                continue
            calls = message.setdefault("tool_calls", [])
            if kind == "call" or not calls:
                calls.append({"index": self._calls - 1, "function": {"arguments": ""}})
            if kind == "call":
                calls[-1] |= {"id": f"call_{secrets.token_hex(12)}", "type": "function"}
                calls[-1]["function"]["name"] = text
            else:
                calls[-1]["function"]["arguments"] += text
        return message

    def _text_of(self, part: Part) -> str:
        text = part.text
        if self._only_controls is not None:
            for token in self._model.control_ids.intersection(part.token_ids):
                if (spelling := self._model.decode([token])) not in self._only_controls:
                    text = text.replace(spelling, "")
        return text

    def _beside(self, part: Part) -> Json:
        reason, scores = part.finish_reason, None
        if self._wants_logprobs:
            rows = logprobs.of_answer(part)
            if part.finish_details and isinstance(part.finish_details.matched, int):
                rows = rows[:-1]  # the end token, which is not in the text
            scores = logprobs.chat_layout(rows, self._model)
        reason = "tool_calls" if reason == "stop" and self._calls else reason
        return {"logprobs": scores, "finish_reason": reason}
