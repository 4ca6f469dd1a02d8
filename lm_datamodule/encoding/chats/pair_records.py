"""Reads a preference pair from a record, in any of the sets of columns that data sets give it."""

import itertools
from typing import NamedTuple

from lm_datamodule.encoding.chats.messages import BadChat, Message
from lm_datamodule.encoding.chats.records import (
    ChatColumns,
    Conversation,
    Record,
    joined,
    turns_of,
    with_loss_on_last,
    without_final_reply,
)
from lm_datamodule.reading.unread import Unread

SIDES = ("chosen", "rejected")
PROMPTS = ("prompt", "messages", "instruction")


class TextPair(NamedTuple):
    """A pair that no chat template renders."""

    prompt: str | None
    """The text before both sides, or None where each side is a whole text."""
    chosen: str
    rejected: str
    unread: tuple[Unread, ...] = ()


def is_two_texts(record: Record) -> bool:
    """Whether the sides are strings and there is no prompt, so that they are encoded as they stand."""
    return not any(name in record for name in PROMPTS) and all(is_text(record[side]) for side in SIDES)


def sides_in(record: Record, columns: ChatColumns) -> tuple[str, list[Conversation]]:
    """Return `Conversation.rendered` of the prompt, and a chat for each side. Loss starts where the two differ."""
    replies = [turns_of(record[side], "assistant") for side in SIDES]
    prompt = [message.weighted(0) for message in without_final_reply(columns.opening(record) or [], *replies)]
    sides = [joined(prompt, turns) for turns in replies]
    shared, chats = _shared_prompt(*sides), []
    for side, messages in zip(SIDES, sides):
        name, differing = columns.names[side], messages[len(shared) :]
        if len(messages) < 2 or messages[-1].role != "assistant":
            raise BadChat(f'"{name}" does not end in a reply to a prompt. Set prompt, or fix the row.')
        if any(one.role == other.role == "assistant" for one, other in itertools.pairwise(differing)):
            raise BadChat(
                f'"{name}" is a list of replies in a row, so one would be the context of the next. If they are '
                "alternatives, make a pair of each with a transform."
            )
        opening = [message.weighted(0) for message in messages[: len(shared)]]
        chats.append(columns.conversation(record, [*opening, *differing[:-1], differing[-1].weighted(1)]))
    chats[0] = chats[0]._replace(unread=columns.unread(record, *SIDES))
    return Conversation(shared).rendered, chats


def last_sides_in(record: Record, columns: ChatColumns) -> tuple[str, list[Conversation]]:
    """Return what `sides_in` does, with loss on the last reply of each side alone."""
    return with_loss_on_last(*sides_in(record, columns))


def texts_in(record: Record, columns: ChatColumns) -> TextPair:
    values = [record[side] for side in SIDES]
    prompt = columns.opening(record)
    chat = columns.conversation(record, prompt or [Message("user", "")])
    for option, is_given in (("system", chat.has_system_column), ("tools", chat.tools)):
        if is_given:
            fix = f"Set {option}=None."
            if prompt is None:
                fix += " Or, if its prompt is in a column, name that with prompt."
            raise BadChat(f'"{columns.names[option]}" would be lost, since no chat template renders this row. {fix}')
    if not all(map(is_text, values)) or [message.role for message in chat.messages] != ["user"]:
        raise BadChat(
            "this pair has messages, and the tokenizer has no chat template. Name one that has, or set chat_template."
        )
    chosen, rejected = (turns_of(value, "user")[0].content or "" for value in values)
    unread = (*columns.unread(record, *SIDES), *chat.unread_keys(()))
    return TextPair(prompt[0].content if prompt else None, chosen, rejected, unread)


def is_text(value: object) -> bool:
    return not isinstance(value, list | dict)


def _shared_prompt(chosen: list[Message], rejected: list[Message]) -> list[Message]:
    """Return the messages that both sides start with, before the last of either."""
    shared = []
    for one, other in zip(chosen[:-1], rejected[:-1]):
        if one is not other and one.weighted(0) != other.weighted(0):
            break
        shared.append(one)
    return shared
