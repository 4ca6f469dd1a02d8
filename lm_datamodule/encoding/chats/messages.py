"""Reads a message from any of the forms that data sets give it."""

import json
import operator
import re
from collections.abc import Iterable, Sized
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from lm_datamodule.base.errors import brief
from lm_datamodule.reading.text import LineError
from lm_datamodule.reading.values import JSON, as_text, is_null, without_surrogates

THINK_TAGS = ("<think>", "</think>")

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")}
_ROLES |= {"human": "user", **dict.fromkeys(("gpt", "chatgpt", "model", "function_call"), "assistant")}
_ROLES |= dict.fromkeys(("observation", "function", "function_response"), "tool")
_WEIGHT_KEYS = ("weight", "loss_weight", "loss", "loss_mask", "train", "training", "trainable")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_ABOUT_A_CALL = ("name", "id", "type", "index", "function")
# Where a model's prompt opened the tag, its output has only the closing one, at the edge of a line.
_UNOPENED = re.compile(r"()((?:(?!<think>).)*?)(\n+</think>\s*|</think>\n\s*)", re.DOTALL)
_INLINE = re.compile(r"(\s*<think>\n*)(.*?)(\n*</think>\s*)", re.DOTALL)
_IS_PLAIN = operator.attrgetter("is_plain")
_PLAIN_ROLES = ("user", "assistant", "system")


class BadChat(Exception):
    """Says what is wrong with one record, and the fix. The caller that knows the record's line reports it."""


class Call(NamedTuple):
    """A call of a tool."""

    name: str
    arguments: Any
    as_given: str | None = None
    """The arguments, where the data has them as JSON text."""
    id: str | None = None


@dataclass(slots=True)
class Message:
    """One message, in no template's dialect."""

    role: str
    content: str | None
    """The text of the message. Only a message that has calls may have None."""
    weight: float = 1.0
    """0 means that a reply has no loss."""
    reasoning: str = ""
    inline: tuple[str, str] | None = None
    """What stood before and after the reasoning, if it was the start of the content."""
    calls: tuple[Call, ...] = ()
    extras: dict[str, Any] | None = None
    """The message's other keys, such as `name`, which go to the template as they are."""
    is_plain: bool = False
    """Whether it is known to have only a role, content and a weight. Most messages do, and take faster paths."""

    @property
    def has_loss(self) -> bool:
        return self.role == "assistant" and self.weight != 0

    def weighted(self, weight: float) -> "Message":
        """Return the message with this weight. `dataclasses.replace` would take five times as long."""
        if weight == self.weight:
            return self
        return Message(
            self.role, self.content, weight, self.reasoning, self.inline, self.calls, self.extras, self.is_plain
        )

    @property
    def as_reference(self) -> str:
        """What a generated reply is judged by: the content, and each call as a line of JSON."""
        calls = ({"name": call.name, "arguments": call.arguments} for call in self.calls)
        return "\n".join(filter(None, [self.content, *map(json_text, calls)]))

    @property
    def whole_content(self) -> str:
        """The content as the data has it, with any inline reasoning."""
        return (self.reasoning.join(self.inline) if self.inline else "") + (self.content or "")


def are_plain(messages: Iterable[Message]) -> bool:
    return all(map(_IS_PLAIN, messages))


def json_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def parsed(value: Any, what: str) -> Any:
    """Parse the value if it is JSON text, as lists and mappings are in a CSV file. `what` names it in an error."""
    if not isinstance(value, str):
        return value
    try:
        found = JSON.decode(value) if value.strip() else None
    except (ValueError, RecursionError):
        raise BadChat(f"{brief(value)} is not JSON, which {what} must be. Fix or remove the row.") from None
    return without_surrogates(found) if "\\ud" in value or "\\uD" in value else found


def messages_of(value: Any) -> list[Message]:
    listed = parsed(value, "a list of messages") or []
    if not isinstance(listed, list):
        raise BadChat(f"{brief(value)} is not a list of messages. Fix or remove the row.")
    return list(map(message_of, listed))


def message_of(given: Any) -> Message:
    if not isinstance(given, dict):
        raise BadChat(f"this is not a list of messages, since it holds {brief(given)}. Fix or remove the row.")
    role, content = given.get("role"), given.get("content")
    if len(given) == 2 and type(content) is str and role in _PLAIN_ROLES and "</think>" not in content:
        return Message(role, content, 1.0, "", None, (), None, True)  # keywords would slow this, the usual case
    return _parse_message(given)


def _parse_message(given: dict[str, Any]) -> Message:
    """Read a message of any form. Each key that is understood is taken out of `rest`, which leaves the extras."""
    rest = {key.strip().lower(): value for key, value in given.items() if not is_null(value)}
    named_role = str(_pop_first(rest, "role", "from")).strip().lower()
    content = _pop_first(rest, "content", "value")
    if (role := _ROLES.get(named_role)) is None:
        raise BadChat(f"a message has the role {brief(named_role)}. Use one of: {', '.join(_ROLES)}.")
    weight = _pop_weight(rest)
    reasoning = next(filter(None, [text_of(rest.pop(key, "")) for key in _REASONING_KEYS]), "")
    calls = _parse_calls(rest.pop("tool_calls", None)) + _parse_calls(rest.pop("function_call", None))
    if isinstance(content, list) and (role != "tool" or all(map(_is_text_part, content))):
        content, thought, called = _from_parts(content)
        reasoning, calls = reasoning or thought, calls + called
    elif isinstance(content, list | dict) and (role == "tool" or named_role == "function_call"):
        content = json_text(content)
    elif content is not None:
        content = text_of(content)
    elif not calls:
        raise BadChat(f"a message of the {role} has no content. Fix or remove the row.")
    inline = None
    if role == "assistant" and not reasoning and content and (found := _inline_reasoning(content)):
        reasoning, inline, content = found[2], (found[1], found[3]), content[found.end() :]
    if named_role == "function_call":
        content, calls = "", calls + _parse_calls(content)
    if role != "assistant" and (calls or reasoning):
        raise BadChat(f"a message of the {role} has a call or reasoning, as only a reply may. Fix or remove the row.")
    is_plain = not (reasoning or inline or calls or rest)
    return Message(role, content, weight, reasoning, inline, calls, rest or None, is_plain)


def without_reasoning(message: Message) -> Message:
    content = message.content
    if message.reasoning and content and (found := _inline_reasoning(content)):
        content = content[found.end() :]
    return replace(message, content=content, reasoning="", inline=None)


def _inline_reasoning(content: str) -> re.Match[str] | None:
    return (_INLINE.match(content) or _UNOPENED.match(content)) if "</think>" in content else None


def text_of(value: Any, name: str = "content") -> str:
    if (isinstance(value, Sized) and not isinstance(value, str | bytes)) or is_null(value):
        raise BadChat(f'"{name}" is {brief(value)}, not text. Fix or remove the row.')
    try:
        return as_text(value, name, 0)
    except LineError as error:
        raise BadChat(error.problem) from None


def is_false(value: Any) -> bool:
    return isinstance(value, str | int | float) and str(value).strip().lower() in ("false", "0", "0.0")


def _pop_first(message: dict[str, Any], *names: str) -> Any:
    """Remove the first of these keys that the message has, and return its value."""
    return next((message.pop(name) for name in names if name in message), None)


def _pop_weight(message: dict[str, Any]) -> float:
    weights = [message.pop(key) for key in _WEIGHT_KEYS if key in message]
    if not is_false(message.pop("masked", False)) or any(map(is_false, weights)):
        return 0.0
    return next((float(weight) for weight in weights if isinstance(weight, int | float) and weight != 1), 1.0)


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text"


def _from_parts(parts: list[Any]) -> tuple[str, str, tuple[Call, ...]]:
    """Return the content, the reasoning and the calls in a list of typed parts."""
    content, reasoning, calls = "", "", list[Call]()
    for part in ({"type": "text", "text": part} if isinstance(part, str) else part for part in parts):
        kind = part.get("type") if isinstance(part, dict) else None
        if kind not in ("text", "reasoning", "thinking", "tool_call"):
            raise BadChat(f"a message has a part that is not text: {brief(part)}. Fix or remove the row.")
        value = next((part[key] for key in ("text", "value", kind) if part.get(key) is not None), None)
        if kind == "tool_call":
            calls += _parse_calls(part if value is None else value)
        elif kind == "text":
            content += text_of(value)
        else:
            reasoning += text_of(value)
    return content, reasoning, tuple(calls)


def _parse_calls(value: Any) -> tuple[Call, ...]:
    found = parsed(value, "a tool call") or []
    return tuple(map(_parse_call, found if isinstance(found, list) else [found]))


def _parse_call(given: Any) -> Call:
    given = parsed(given, "a tool call")
    function = (given.get("function") or given) if isinstance(given, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadChat(f'{brief(given)} is no tool call with a "name". Fix or remove the row.')
    rest = {key: value for key, value in (given | function).items() if key not in _ABOUT_A_CALL and value is not None}
    arguments = next((rest[key] for key in ("arguments", "parameters", "args", "input") if key in rest), None)
    if rest and arguments is None:
        raise BadChat(f'the call {brief(given)} has no "arguments", but other keys. Rename the one that holds them.')
    as_given = arguments if isinstance(arguments, str) and arguments.strip() else None
    arguments = parsed(arguments, "the arguments of a call") or {}
    if not isinstance(arguments, dict):
        raise BadChat(f"the arguments of a call are {brief(arguments)}, and no mapping. Fix or remove the row.")
    return Call(function["name"], arguments, as_given, given.get("id"))
