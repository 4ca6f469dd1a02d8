"""A chat, from any of the sets of columns that data sets give it."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from lm_datamodule.base.errors import brief
from lm_datamodule.encoding.chats.messages import (
    BadChat,
    Message,
    are_plain,
    is_false,
    json_text,
    message_of,
    messages_of,
    parsed,
    text_of,
    without_reasoning,
)
from lm_datamodule.reading.columns import Columns, Table

Row = dict[str, Any]
"""The values that are not null, by the usual name of their column."""

_OTHER_NAMES = {"messages": "conversations", "system": "system_prompt"}
_MESSAGES = re.compile(r'\s*(\[\s*)?\{\s*"(role|content|from)"\s*:')
_TURNS = ("messages", "prompt", "completion", "chosen", "rejected")
_BESIDE_MESSAGES = frozenset(("system", "tools", "chat_template_kwargs"))
_PRINTED = ("[{'role': ", "[{'content': ", "[{'from': ")  # as pandas writes them into a CSV file
_FIXED = ("instruction", "input", "output", "history", "chat_template_kwargs")


class Conversation(NamedTuple):
    """What a template is given for one row."""

    messages: list[Message]
    tools: list[Any] | None = None
    variables: dict[str, Any] | None = None
    has_system_column: bool = False
    """The first message comes from there."""

    @property
    def split_key(self) -> str:
        """The user's turns before the first reply to one."""
        turns: list[str] = []
        for message in self.messages:
            if message.role == "user":
                turns.append(message.content or "")
            elif message.role == "assistant" and turns:
                break
        return "\0".join(turns)

    @property
    def contents(self) -> str:
        """All that it holds, as one text."""
        if are_plain(self.messages):
            texts = [message.content or "" for message in self.messages]
        else:
            texts = [f"{message.reasoning}{message.content}{message.calls or ''}" for message in self.messages]
        return "\0".join([*texts, json_text(self.tools)] if self.tools else texts)

    @property
    def rendered(self) -> str:
        """What release 0.2.0 split by. Its checkpoints imply that."""
        messages = self.messages[self.has_system_column :]
        if are_plain(messages):
            return "\0".join([f"{message.role}\0{message.content}" for message in messages])
        calls = ([call[:2] for call in message.calls] or "" for message in messages)
        return "\0".join(f"{message.role}\0{message.whole_content}{own}" for message, own in zip(messages, calls))


@dataclass(frozen=True)
class ChatColumns:
    """Where a row has the parts of its chat. None leaves a column unread."""

    names: dict[str, str | None]
    """The column that stands for each of "messages", "prompt", "system", "tools" and so on."""
    keeps_reasoning: bool
    required: tuple[str, ...] = ()
    """The first of `names`, which every row must have."""

    @property
    def wanted(self) -> Columns:
        named = [name for usual, name in self.names.items() if name not in (usual, None)]
        read, count = [name for _, name in self._read()], len(self.required)
        return Columns(read[:count], optional=read[count:], named=named, as_text=False)

    def rows(self, table: Table) -> Iterator[Row]:
        found = [
            (usual, values)
            for (usual, _), values in zip(self._read(), table.values)
            if set(map(type, values)) != {type(None)}
        ]
        found.reverse()  # so that a column's own name wins over its other one
        as_text = [usual for usual, values in found if usual in _TURNS and str in map(type, values)]
        for number in range(len(table.lines)):
            row = {usual: value for usual, values in found if (value := values[number]) is not None}
            yield _with_turns_parsed(row, as_text) if len(as_text) > 1 else row

    def opening(self, row: Row) -> list[Message] | None:
        """The messages of the row before any completion. None if it has no column for them."""
        if "prompt" in row and ("messages" not in row or self.is_named("prompt")):
            return turns_of(row["prompt"], "user")
        if "messages" in row:
            return messages_of(row["messages"])
        if "instruction" not in row:
            return None
        history = parsed(row.get("history"), '"history"') or []
        if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise BadChat(f'"history" is {brief(history)}, and no list of [question, answer]. Fix or remove the row.')
        question = "\n".join(filter(None, (_text(row, "instruction"), _text(row, "input"))))
        texts = [*(text for pair in history for text in pair), question]
        return [message_of({"role": ("user", "assistant")[i % 2], "content": text}) for i, text in enumerate(texts)]

    def conversation(self, row: Row, messages: list[Message]) -> Conversation:
        """These messages with the row's system prompt, tools and variables."""
        if not self.keeps_reasoning:
            messages = list(map(without_reasoning, messages))
        if _BESIDE_MESSAGES.isdisjoint(row):
            return Conversation(messages)
        system = _text(row, "system")
        if system and messages and messages[0].role == "system":
            if messages[0].content != system:
                raise BadChat(
                    "the row has two system prompts: a column and a message. Set system=None to keep the message."
                )
            system = ""
        variables = parsed(row.get("chat_template_kwargs"), '"chat_template_kwargs"') or None
        if not isinstance(variables, dict | None):
            raise BadChat(f'"chat_template_kwargs" is {brief(variables)}, and no mapping. Fix or remove the row.')
        first = [Message("system", system, is_plain=True)] if system and messages else []
        return Conversation(first + messages, tools_of(row.get("tools")), variables, bool(first))

    def is_named(self, usual: str) -> bool:
        return self.names[usual] != usual

    def _read(self) -> list[tuple[str, str]]:
        """The usual name and the actual one of each column."""
        found = []
        for usual, name in self.names.items():
            found += [(usual, name)] if name is not None else []
            found += [(usual, _OTHER_NAMES[usual])] if name == usual and usual in _OTHER_NAMES else []
        return found + [(name, name) for name in _FIXED]


def chats_in(row: Row, columns: ChatColumns) -> tuple[str, list[Conversation]]:
    """`Conversation.rendered`, and the row's one chat for supervised training. It has none if its list is empty."""
    if "label" in row and is_false(row["label"]):
        raise BadChat(
            'its "label" is false, so the reply is one not to learn. Set filters=[["label", "==", True]] to keep the '
            "good ones. Any filter on that column ends this check."
        )
    messages = columns.opening(row)
    is_answered = bool(messages and messages[-1].role == "assistant")
    completion = row.get("completion", row.get("output") if "instruction" in row else None)
    is_whole = is_answered and "messages" in row and not (columns.is_named("prompt") or columns.is_named("completion"))
    if completion is not None and not is_whole:
        if not messages and not isinstance(completion, list):
            raise BadChat("the row has a completion, and no prompt. Name its column with prompt, or fix the row.")
        has_history = "history" in row and "instruction" in row
        replies = turns_of(completion, "assistant")
        prompt = without_final_reply(messages or [], replies)
        messages = joined([message if has_history else message.weighted(0) for message in prompt], replies)
    elif not (is_answered or columns.is_named("completion")) and "chosen" in row and "rejected" in row:
        raise BadChat(
            'this is a preference pair, with no reply of its own. Read it with Pairs, or set completion="chosen".'
        )
    elif messages is None or "messages" not in row or columns.is_named("completion"):
        wanted = f'"{columns.names["messages"]}"' if messages is None else "completion"
        raise BadChat(
            f"the row has no {wanted}. Fix or remove it, or name its columns with column, prompt and completion."
        )
    chat = columns.conversation(row, messages)
    return chat.rendered, [chat] if messages else []


def last_replies_in(row: Row, columns: ChatColumns) -> tuple[str, list[Conversation]]:
    """The same, with loss on the last reply alone."""
    rendered, chats = chats_in(row, columns)
    for messages, *_ in chats:
        last = max((number for number, message in enumerate(messages) if message.role == "assistant"), default=0)
        messages[:last] = [message.weighted(0) for message in messages[:last]]
    return rendered, chats


def _with_turns_parsed(row: Row, names: list[str]) -> Row:
    """A CSV file has messages as JSON text, in two columns at least. In just one, that is text about JSON."""
    spelt = [name for name in names if isinstance(text := row.get(name), str) and _MESSAGES.match(text)]
    with contextlib.suppress(BadChat):
        return row | {name: parsed(row[name], "") for name in spelt} if len(spelt) > 1 else row
    return row


def turns_of(value: Any, role: str) -> list[Message]:
    """A prompt or a completion: text, one message or a list of them."""
    if isinstance(value, list):
        return messages_of(value)
    if isinstance(value, str) and value.startswith(_PRINTED):
        raise BadChat(f"{brief(value)} is messages as Python prints them. Save the rows as JSONL or Parquet.")
    return [message_of(value if isinstance(value, dict) else {"role": role, "content": value})]


def without_final_reply(prompt: list[Message], *completions: list[Message]) -> list[Message]:
    """A column of messages may hold the whole chat, with the reply that another column has too."""
    is_repeated = prompt and prompt[-1].role == "assistant" and any(prompt[-1:] == own[-1:] for own in completions)
    return prompt[:-1] if is_repeated else prompt


def joined(prompt: list[Message], completion: list[Message]) -> list[Message]:
    """A completion may be the whole chat, and so repeat the prompt or its question. What it repeats has no loss."""
    if not (prompt and completion) or completion[0].role not in ("system", "user"):
        return prompt + completion

    def said(message: Message) -> str:
        return (message.content or "").strip()

    questions = [said(message) for message in prompt if message.role == "user"]
    asked = [number for number, message in enumerate(completion) if message.role == "user"]
    if questions and [said(completion[number]) for number in asked[: len(questions)]] == questions:
        last = asked[len(questions) - 1]
    elif prompt[-1].role != "user":
        return prompt + completion
    else:  # the prompt may be only a later question, or a system prompt and a question in one text
        repeated = [number for number in asked if not questions[-1] or questions[-1].endswith(said(completion[number]))]
        if not repeated:
            raise BadChat(
                "the reply's column holds a whole chat, and the prompt is not in it. Leave out or fix the prompt."
            )
        last = repeated[-1] if questions[-1] else 0
    system = [message for message in prompt[:1] if message.role == "system" != completion[0].role]
    return [*system, *(message.weighted(0) for message in completion[:last]), *completion[last:]]


def tools_of(value: Any) -> list[Any] | None:
    """In the wrapped form that templates take. None for an empty list, for which some would print their boilerplate."""
    found = parsed(value, '"tools"') or []
    tools = [parsed(tool, "a tool") for tool in (found if isinstance(found, list) else [found])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadChat(f'"tools" is {brief(found)}, and no list of schemas. Fix the row, or set tools=None.')
    return list(map(_wrapped, tools)) or None


def _wrapped(tool: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(function := tool.get("function", tool), dict) or "name" not in function:
        return tool  # one of a kind that only its own template knows
    schema = {
        "parameters" if key == "input_schema" else key: parsed(value, '"parameters"') if key == "parameters" else value
        for key, value in function.items()
        if function is not tool or (key, value) != ("type", "function")
    }
    return {"type": "function", "function": schema} if function is tool else tool | {"function": schema}


def _text(row: Row, name: str) -> str:
    return text_of(row.get(name, ""), name)
