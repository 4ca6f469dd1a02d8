"""Reads a chat from a record, in any of the sets of columns that data sets give it."""

import re
from collections.abc import Collection, Iterator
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
from lm_datamodule.encoding.chats.tools import tools_of, without_padding
from lm_datamodule.reading.columns import Columns, Table
from lm_datamodule.reading.unread import Unread, has_value

Record = dict[str, Any]
"""A record's values that are not null, by the usual name of their column."""

OTHER_NAMES = {"messages": "conversations", "system": "system_prompt", "tools": "functions", "prompt": "question"}
_MESSAGES = re.compile(r'\s*(\[\s*)?\{\s*"(role|content|from)"\s*:')
_TURNS = ("messages", "prompt", "completion", "chosen", "rejected")
_BESIDE_MESSAGES = frozenset(("system", "tools", "chat_template_kwargs", "enable_thinking"))
_OF_A_RESULT = ("tool_call_id", "name")  # they only say again which call a result follows
_PRINTED = ("[{'role': ", "[{'content': ", "[{'from': ")  # as pandas writes them into a CSV file
_FIXED = ("instruction", "input", "output", "history", "chat_template_kwargs", "enable_thinking")


class Conversation(NamedTuple):
    """What a template is given for one record."""

    messages: list[Message]
    tools: list[Any] | None = None
    variables: dict[str, Any] | None = None
    has_system_column: bool = False
    """Whether the first message comes from the system column."""
    unread: tuple[Unread, ...] = ()
    """The record's columns that some form of chat has, and that this one does not use."""

    def unread_keys(self, read_by_template: Collection[str]) -> Iterator[Unread]:
        """Yield the keys of its messages and its variables that neither we nor the template read."""
        yield from (Unread(*field) for field in (self.variables or {}).items() if field[0] not in read_by_template)
        for message in self.messages:
            harmless = _OF_A_RESULT if message.role == "tool" else ()
            for name, value in (message.extras or {}).items():
                if name not in read_by_template and name not in harmless:
                    yield Unread(name, value)
            yield from message.unread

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
        """Everything that the chat holds, as one text."""
        if are_plain(self.messages):
            texts = [message.content or "" for message in self.messages]
        else:
            texts = [f"{message.reasoning}{message.content}{message.calls or ''}" for message in self.messages]
        return "\0".join([*texts, json_text(self.tools)] if self.tools else texts)

    @property
    def rendered(self) -> str:
        """The text that release 0.2.0 used as the split key. Its checkpoints depend on it."""
        messages = self.messages[1:] if self.has_system_column else self.messages
        if are_plain(messages):
            return "\0".join([f"{message.role}\0{message.content}" for message in messages])
        texts = []
        for message in messages:
            calls = [(call.name, call.arguments) for call in message.calls]
            texts.append(f"{message.role}\0{message.whole_content}{calls or ''}")
        return "\0".join(texts)


@dataclass(frozen=True)
class ChatColumns:
    """Says which columns of a record hold the parts of its chat."""

    names: dict[str, str | None]
    """The column for each of "messages", "prompt", "system", "tools" and so on. None leaves that part unread."""
    keeps_reasoning: bool
    required: tuple[str, ...] = ()
    """The first few of `names`, which every record must have."""

    @property
    def wanted(self) -> Columns:
        named = [name for usual, name in self.names.items() if name not in (usual, None)]
        read, count = [name for _, name in self._columns_to_read()], len(self.required)
        return Columns(read[:count], optional=read[count:], named=named, as_text=False)

    def records(self, table: Table) -> Iterator[Record]:
        columns = [
            (usual, name, values)
            for (usual, name), values in zip(self._columns_to_read(), table.values)
            if set(map(type, values)) != {type(None)}
        ]
        text_columns = list(
            {usual: None for usual, _, values in columns if usual in _TURNS and str in map(type, values)}
        )
        for number in range(len(table.lines)):
            record: Record = {}
            for usual, name, values in columns:
                if (value := values[number]) is not None:
                    record[name if usual in record else usual] = value  # "messages" wins over "conversations"
            yield _with_turns_parsed(record, text_columns) if len(text_columns) > 1 else record

    def opening_columns(self, record: Record) -> tuple[str, ...]:
        """Return the usual names of the columns that hold the record's messages before any completion."""
        if "prompt" in record and ("messages" not in record or self.is_named("prompt")):
            return "prompt", "history"
        if "messages" in record:
            return ("messages",)
        return ("instruction", "input", "history") if "instruction" in record else ()

    def opening(self, record: Record) -> list[Message] | None:
        """Return the record's messages before any completion, or None if it has no column for them."""
        match self.opening_columns(record):
            case ("messages",):
                return messages_of(record["messages"])
            case ("prompt", _):
                return _history(record) + turns_of(record["prompt"], "user")
            case ("instruction", *_):
                question = "\n".join(filter(None, (_text(record, "instruction"), _text(record, "input"))))
                return [*_history(record), message_of({"role": "user", "content": question})]
        return None

    def unread(self, record: Record, *used: str) -> tuple[Unread, ...]:
        """Return the record's columns that are neither these, nor its opening, nor beside its messages."""
        unused = record.keys() - {*used, *self.opening_columns(record)} - _BESIDE_MESSAGES
        return tuple(Unread(self.names.get(usual) or usual, record[usual], "column") for usual in sorted(unused))

    def conversation(self, record: Record, messages: list[Message]) -> Conversation:
        """Return these messages with the record's system prompt, tools and variables."""
        if not self.keeps_reasoning:
            messages = list(map(without_reasoning, messages))
        if _BESIDE_MESSAGES.isdisjoint(record):
            return Conversation(messages)
        system = _text(record, "system")
        if system and messages and messages[0].role == "system":
            if messages[0].content != system:
                raise BadChat(
                    "the row has two system prompts: a column and a message. Set system=None to keep the message."
                )
            system = ""
        variables = parsed(record.get("chat_template_kwargs"), '"chat_template_kwargs"') or None
        if not isinstance(variables, dict | None):
            raise BadChat(f'"chat_template_kwargs" is {brief(variables)}, and no mapping. Fix or remove the row.')
        if has_value(thinks := record.get("enable_thinking")):
            variables = {"enable_thinking": not is_false(thinks), **(variables or {})}
        first = [Message("system", system, is_plain=True)] if system and messages else []
        messages, tools = without_padding(first + messages, tools_of(record.get("tools")))
        return Conversation(messages, tools, variables, bool(first))

    def columns_for(self, usual_names: Collection[str]) -> list[str]:
        return [name for usual, name in self._columns_to_read() if usual in usual_names]

    def is_named(self, usual: str) -> bool:
        """Whether the user has named another column for this part."""
        return self.names[usual] != usual

    def _columns_to_read(self) -> list[tuple[str, str]]:
        """Return the usual name and the actual name of each column."""
        columns = []
        for usual, name in self.names.items():
            if name is not None:
                columns.append((usual, name))
            if name == usual and usual in OTHER_NAMES and (usual != "prompt" or "completion" not in self.names):
                columns.append((usual, OTHER_NAMES[usual]))
        return columns + [(name, name) for name in _FIXED]


def chats_in(record: Record, columns: ChatColumns) -> tuple[str, list[Conversation]]:
    """Return `Conversation.rendered`, and a list of the record's one chat. The list is empty if it has no messages."""
    if "label" in record and is_false(record["label"]):
        raise BadChat(
            'its "label" is false, so the reply is one not to learn. Set filters=[["label", "==", True]] to keep the '
            "good ones. Any filter on that column ends this check."
        )
    messages = columns.opening(record)
    is_answered = bool(messages and messages[-1].role == "assistant")
    completion = record.get("completion", record.get("output") if "instruction" in record else None)
    is_whole = (
        is_answered and "messages" in record and not (columns.is_named("prompt") or columns.is_named("completion"))
    )
    used = ["label"]
    if completion is not None and not is_whole:
        used.append("completion" if "completion" in record else "output")
        if not messages and not isinstance(completion, list):
            raise BadChat("the row has a completion, and no prompt. Name its column with prompt, or fix the row.")
        earlier = len(_history(record)) if "history" in columns.opening_columns(record) else 0
        replies = turns_of(completion, "assistant")
        prompt = without_final_reply(messages or [], replies)
        messages = joined([*prompt[:earlier], *(message.weighted(0) for message in prompt[earlier:])], replies)
    elif not (is_answered or columns.is_named("completion")) and "chosen" in record and "rejected" in record:
        raise BadChat(
            'this is a preference pair, with no reply of its own. Read it with Pairs, or set completion="chosen".'
        )
    elif messages is None or "messages" not in record or columns.is_named("completion"):
        wanted = f'"{columns.names["messages"]}"' if messages is None else "completion"
        raise BadChat(
            f"the row has no {wanted}. Fix or remove it, or name its columns with column, prompt and completion."
        )
    chat = columns.conversation(record, messages)
    chat = chat._replace(unread=columns.unread(record, *used)) if len(record) > 1 else chat
    return chat.rendered, [chat] if messages else []


def last_replies_in(record: Record, columns: ChatColumns) -> tuple[str, list[Conversation]]:
    """Return what `chats_in` does, with loss on the last reply alone."""
    return with_loss_on_last(*chats_in(record, columns))


def with_loss_on_last(rendered: str, chats: list[Conversation]) -> tuple[str, list[Conversation]]:
    for messages, *_ in chats:
        last = max((number for number, message in enumerate(messages) if message.role == "assistant"), default=0)
        messages[:last] = [message.weighted(0) for message in messages[:last]]
    return rendered, chats


def _history(record: Record) -> list[Message]:
    history = parsed(record.get("history"), '"history"') or []
    if isinstance(history, list) and all(isinstance(turn, dict) for turn in history):
        return messages_of(history)
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadChat(f'"history" is {brief(history)}, and no list of [question, answer]. Fix or remove the row.')
    turns = (zip(("user", "assistant"), pair) for pair in history)
    return [message_of({"role": role, "content": text}) for turn in turns for role, text in turn]


def _with_turns_parsed(record: Record, names: list[str]) -> Record:
    """Parse the messages that a CSV file has as JSON text. If just one column looks so, it is text about JSON."""
    as_json = [name for name in names if isinstance(text := record.get(name), str) and _MESSAGES.match(text)]
    if len(as_json) < 2:
        return record
    try:
        return record | {name: parsed(record[name], "") for name in as_json}
    except BadChat:
        return record


def turns_of(value: Any, role: str) -> list[Message]:
    """Read a prompt or a completion, which may be text, one message or a list of messages."""
    if isinstance(value, list):
        return messages_of(value)
    if isinstance(value, str) and value.startswith(_PRINTED):
        raise BadChat(f"{brief(value)} is messages as Python prints them. Save the rows as JSONL or Parquet.")
    return [message_of(value if isinstance(value, dict) else {"role": role, "content": value})]


def without_final_reply(prompt: list[Message], *completions: list[Message]) -> list[Message]:
    """Drop the prompt's last reply if a completion repeats it, since a column of messages may hold the whole chat."""
    ends_in_reply = prompt and prompt[-1].role == "assistant"
    if ends_in_reply and any(prompt[-1:] == completion[-1:] for completion in completions):
        return prompt[:-1]
    return prompt


def joined(prompt: list[Message], completion: list[Message]) -> list[Message]:
    """Join a prompt and its completion. A completion may be the whole chat, and what it repeats then has no loss."""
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
    system = prompt[:1] if prompt[0].role == "system" and completion[0].role != "system" else []
    return [*system, *(message.weighted(0) for message in completion[:last]), *completion[last:]]


def _text(record: Record, name: str) -> str:
    return text_of(record.get(name, ""), name)
