"""A reply's answers or its error, whichever API's reply it is."""

from typing import NamedTuple

import msgspec

from tokenloom.frontend.api.bodies import Json

Reply = Json | list[Json]  # llama-server's routes give a list for several answers


class Answer(NamedTuple):
    """One answer's text and the reason that it ended, in its API's own word."""

    text: str = ""
    finish_reason: str = ""
    reasoning: str = ""
    tool_calls: list[Json] | None = None


def error_of(body: Reply) -> Json | None:
    """Returns a reply's error, or None if it has answers."""
    return body.get("error") if isinstance(body, dict) else None


def read_answers(body: Reply) -> list[Answer]:
    """Returns a reply's answers, of which there are several if it had several prompts or `n`."""
    if isinstance(body, list) and all("score" in each for each in body):
        return [_as_json(body)]
    if isinstance(body, list):
        return [answer for each in body for answer in read_answers(each)]
    if "embedding" in body or "results" in body:
        return [_as_json(body.get("embedding", body.get("results")))]
    if "data" in body:
        return read_answers(body["data"])
    if "choices" in body:
        return [_of_choice(choice) for choice in body["choices"]]
    if "output" in body:
        return [_of_response(body)]
    if "stop_reason" in body:
        return [_of_message(body)]
    return [Answer(body.get("content", ""), body.get("stop_type", ""))]  # see response_fields


def _as_json(value: object) -> Answer:
    return Answer(value if isinstance(value, str) else msgspec.json.encode(value).decode())


def _of_choice(choice: Json) -> Answer:
    message = choice.get("message") or {"content": choice["text"]}
    reasoning = message.get("reasoning_content") or ""
    reason = choice.get("finish_reason") or ""
    return Answer(message["content"] or "", reason, reasoning, message.get("tool_calls"))


def _of_response(body: Json) -> Answer:
    parts = [p for item in body["output"] for p in item.get("content") or item.get("summary") or ()]
    reasoning = _joined(parts, "reasoning_text") or _joined(parts, "summary_text")
    reason = (body.get("incomplete_details") or {}).get("reason") or body["status"]
    calls = [item for item in body["output"] if "call_id" in item]
    return Answer(_joined(parts, "output_text"), reason, reasoning, calls)


def _of_message(body: Json) -> Answer:
    blocks = body["content"]
    thinking = _joined(blocks, "thinking", key="thinking")
    calls = [block for block in blocks if block["type"] == "tool_use"]
    return Answer(_joined(blocks, "text"), body["stop_reason"], thinking, calls)


def _joined(parts: list[Json], kind: str, key: str = "text") -> str:
    return "".join(part[key] for part in parts if part["type"] == kind)
