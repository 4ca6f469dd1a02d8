"""A preference pair, from any of the sets of columns that data sets give it."""

from dataclasses import replace
from typing import NamedTuple

from lm_datamodule.encoding.chats.messages import BadChat, Message
from lm_datamodule.encoding.chats.rows import ChatColumns, Conversation, Row, joined, turns_of, without_final_reply

SIDES = ("chosen", "rejected")
_PROMPTS = ("prompt", "messages", "instruction")


class TextPair(NamedTuple):
    """A pair that no chat template renders."""

    prompt: str | None
    """None where each side is a whole text."""
    chosen: str
    rejected: str


def is_two_texts(row: Row) -> bool:
    """Whether the sides are strings and there is no prompt, so that they are encoded as they stand."""
    return not any(name in row for name in _PROMPTS) and all(_is_text(row[side]) for side in SIDES)


def sides_in(row: Row, columns: ChatColumns) -> tuple[str, list[Conversation]]:
    """What decides the pair's split, and a chat for each side, with loss on its last reply alone."""
    replies = {side: turns_of(row[side], "assistant") for side in SIDES}
    prompt = without_final_reply(columns.opening(row) or [], *replies.values())
    sides = []
    for side in SIDES:
        messages = joined(prompt, replies[side])
        if len(messages) < 2 or messages[-1].role != "assistant":
            raise BadChat(f'"{columns.names[side]}" does not end in a reply to a prompt. Set prompt, or fix the row.')
        sides.append([*(replace(message, weight=0) for message in messages[:-1]), replace(messages[-1], weight=1)])
    return Conversation(_shared(*sides)).hashed, [columns.conversation(row, messages) for messages in sides]


def texts_in(row: Row, columns: ChatColumns) -> TextPair:
    values = [row[side] for side in SIDES]
    prompt = columns.opening(row)
    chat = columns.conversation(row, prompt or [Message("user", "")])
    for option, is_given in (("system", chat.has_system_column), ("tools", chat.tools)):
        if is_given:
            fix = f"Set {option}=None."
            if prompt is None:
                fix += " Or, if its prompt is in a column, name that with prompt."
            raise BadChat(f'"{columns.names[option]}" would be lost, since no chat template renders this row. {fix}')
    if not all(map(_is_text, values)) or [message.role for message in chat.messages] != ["user"]:
        raise BadChat(
            "this pair has messages, and the tokenizer has no chat template. Name one that has, or set chat_template."
        )
    return TextPair(
        prompt[0].content if prompt else None, *(turns_of(value, "user")[0].content or "" for value in values)
    )


def _is_text(value: object) -> bool:
    return not isinstance(value, list | dict)


def _shared(chosen: list[Message], rejected: list[Message]) -> list[Message]:
    count = next((i for i, (one, other) in enumerate(zip(chosen[:-1], rejected[:-1])) if one != other), None)
    return chosen[: min(len(chosen), len(rejected)) - 1 if count is None else count]
