"""A conversation rendered by its chat template, with the place of each message found and checked."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import orjson

from lm_datamodule.base.errors import ConfigError, brief, import_extra
from lm_datamodule.reading.columns import match
from lm_datamodule.reading.text import LineError
from lm_datamodule.reading.values import as_text

Message = dict[str, Any]

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")}
_ROLES |= {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant", "observation": "tool"}
_SLOT = re.compile("\ufdd3([0-9]+)\ufdd4")
_TRIMS: tuple[Callable[[str], str], ...] = (str, str.strip, str.rstrip, str.lstrip, lambda text: text.lstrip("\n"))


class Rendered(NamedTuple):
    """The text is literals[0] + contents[0] + literals[1] + ... + literals[-1]."""

    literals: tuple[str, ...]
    contents: list[str]
    is_reply: list[bool]


def messages_of(value: Any, line: int) -> list[Message]:
    """A row's messages as `role` and `content`, from that form or ShareGPT's, as a list or as JSON in a cell."""
    if isinstance(value, str):
        try:
            value = orjson.loads(value or "[]")
        except ValueError:
            raise LineError(line, f"{brief(value)} is not a JSON list of messages. Fix or remove the row.") from None
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        raise LineError(line, f"{brief(value)} is not a list of messages. Fix or remove the row.")
    return [_message(message, line) for message in value]


def _message(message: Message, line: int) -> Message:
    if len(message) == 2 and message.get("role") in ("user", "assistant") and type(message.get("content")) is str:
        as_text(message["content"], "content", line)
        return message
    # Arrow gives every message every key that any message has, as null.
    given = {key: value for key, value in message.items() if value is not None}
    role = given.pop(match("role", given) or match("from", given) or "role", None)
    content = given.pop(match("content", given) or match("value", given) or "content", None)
    if (known := _ROLES.get(str(role).strip().lower())) is None:
        raise LineError(line, f"a message has the role {brief(role)}. Use one of: {', '.join(_ROLES)}.")
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "".join(as_text(part.get("text"), "text", line) for part in content)
    if content is None or isinstance(content, list | dict) or given.get("tool_calls") or given.get("function_call"):
        raise LineError(line, f"a {known} message has a tool call, or content that is not text. Fix or remove the row.")
    return {**given, "role": known, "content": as_text(content, "content", line)}


def _is_trained_on(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") not in (0, "0", "0.0")


class ChatTemplate:
    """Renders each shape of conversation once with slots for its messages, which shows what is the template's own."""

    def __init__(self, template: str, variables: Mapping[str, Any]) -> None:
        self._syntax_error = import_extra("jinja2", "chat").TemplateSyntaxError
        self._render_all = import_extra("transformers.utils.chat_template_utils", "chat").render_jinja_template
        self._template, self._variables = template, variables
        self._shapes: dict[tuple[tuple[str, bool], ...], tuple[tuple[str, ...], list[int]]] = {}

    def render(self, messages: list[Message], line: int) -> Rendered:
        text = self._render(messages, line)
        literals, numbers = self._shape(messages, line)
        contents, at = [], len(literals[0])
        for number, literal in zip(numbers, literals[1:]):
            trimmed = (trim(messages[number]["content"]) for trim in _TRIMS)
            contents.append(next((content for content in trimmed if text.startswith(content + literal, at)), ""))
            at += len(contents[-1]) + len(literal)
        if text != literals[0] + "".join(map(str.__add__, contents, literals[1:])):
            raise LineError(
                line,
                "the chat template rewrites a message or adds other fields of it, so the replies cannot be found for "
                "certain. Remove the row, or give a chat_template that prints each content as it is.",
            )
        return Rendered(literals, contents, [_is_trained_on(messages[number]) for number in numbers])

    def _shape(self, messages: list[Message], line: int) -> tuple[tuple[str, ...], list[int]]:
        shape = tuple((m["role"], bool(m["content"]) or m["role"] == "assistant") for m in messages)
        if shape not in self._shapes:
            slots = [{"role": role, "content": f"\ufdd3{i}\ufdd4" * filled} for i, (role, filled) in enumerate(shape)]
            parts = _SLOT.split(self._render(slots, line))
            numbers = list(map(int, parts[1::2]))
            for i, (role, filled) in enumerate(shape):
                if filled and (i not in numbers or (role == "assistant" and numbers.count(i) > 1)):
                    raise LineError(
                        line,
                        f"the chat template leaves out or repeats message {i + 1} ({role}). "
                        "Fix the row, or give another chat_template.",
                    )
            self._shapes[shape] = tuple(parts[::2]), numbers
        return self._shapes[shape]

    def _render(self, messages: list[Message], line: int) -> str:
        try:
            return str(self._render_all([messages], chat_template=self._template, **self._variables)[0][0])
        except Exception as error:  # a template may raise anything
            if isinstance(error, self._syntax_error):
                raise ConfigError(f"The chat template is not valid Jinja ({error}). Fix chat_template.") from None
            raise LineError(line, f"the chat template refuses this row ({error}). Fix or remove it.") from None
