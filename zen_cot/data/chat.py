"""Reads conversations in the OpenAI (`role`, `content`) and ShareGPT (`from`, `value`) formats."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from zen_cot.data.rows import InputRecord

_ASSISTANT_ROLES = ("assistant", "gpt", "chatgpt", "model", "bot")
_SYSTEM_ROLES = ("system", "developer")


class Conversation(NamedTuple):
    prompt: str  # Every message before the reply, except system messages.
    reply: str  # The last message, if it is the assistant's.


def read_prompt(row: InputRecord, *names: str) -> str:
    """Reads a column that holds plain text, or a conversation whose prompt is returned."""
    conversation = read_conversation(row, *names)
    return conversation.prompt if conversation else row.get_optional_text(*names)


def read_reply(row: InputRecord, *names: str) -> str:
    """Reads a column that holds plain text, or a conversation whose reply is returned."""
    conversation = read_conversation(row, *names)
    return conversation.reply if conversation else row.get_optional_text(*names)


def read_conversation(row: InputRecord, *names: str) -> Conversation | None:
    """Returns None unless the first of `names` that has a value is a list of messages."""
    messages = row.parse_value(*names)
    if not (isinstance(messages, list) and messages and all(map(_is_message, messages))):
        return None
    turns = [
        (role, _read_content(message))
        for message in map(row.wrap_nested, messages)
        if (role := message.get_text("role", "from").lower()) not in _SYSTEM_ROLES
    ]
    reply = turns.pop()[1] if turns and turns[-1][0] in _ASSISTANT_ROLES else ""
    return Conversation("\n\n".join(text for _, text in turns if text), reply)


def _is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and ("role" in value or "from" in value)


def _read_content(message: InputRecord) -> str:
    content = message.get_value("content", "value")
    if not isinstance(content, list):
        return message.to_text(content, "content")
    parts = [
        message.wrap_nested({"text": part} if isinstance(part, str) else part) for part in content
    ]
    if any(part.get_value("text") is None and part.get_value("type") != "text" for part in parts):
        raise message.make_error("a message has content that is not text, such as an image")
    return "\n".join(part.get_optional_text("text") for part in parts)
