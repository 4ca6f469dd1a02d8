"""Reads a message from any of the forms that data sets give it."""

import itertools
import json
import operator
import re
from collections.abc import Iterable, Sized
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from lm_datamodule.base.errors import brief
from lm_datamodule.reading.text import LineError
from lm_datamodule.reading.unread import Unread, has_value
from lm_datamodule.reading.values import JSON, as_text, is_null, without_surrogates

THINK_TAGS = ("<think>", "</think>")

_CALL_ROLES = ("function_call", "tool_call")
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")}
_ROLES |= {"human": "user", **dict.fromkeys(("gpt", "chatgpt", "model", *_CALL_ROLES), "assistant")}
_ROLES |= dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool")
_WEIGHT_KEYS = ("weight", "loss_weight", "loss", "loss_mask", "loss_scale", "train", "training", "trainable")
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
    """1, or 0 where a reply has no loss."""
    reasoning: str = ""
    inline: tuple[str, str] | None = None
    """What stood before and after the reasoning, if it was the start of the content."""
    calls: tuple[Call, ...] = ()
    extras: dict[str, Any] | None = None
    """The message's other keys, such as `name`, which go to the template as they are."""
    is_plain: bool = False
    """Whether it is known to have only a role, content and a weight. Most messages do, and take faster paths."""
    masked: tuple[tuple[int, int], ...] = ()
    """The ranges of a reply's content that have no loss."""
    unread: tuple[Unread, ...] = ()
    """What its parts and calls hold beyond what is read, and any weight that cannot be followed."""

    @property
    def has_loss(self) -> bool:
        return self.role == "assistant" and self.weight != 0

    def weighted(self, weight: float) -> "Message":
        """Return the message with this weight. `dataclasses.replace` would take five times as long."""
        if weight == self.weight:
            return self
        if self.is_plain:
            return Message(self.role, self.content, weight, "", None, (), None, True)
        return replace(self, weight=weight)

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
    if all(
        type(given) is dict
        and len(given) == 2
        and given.get("role") in _PLAIN_ROLES
        and type(given.get("content")) is str
        for given in listed
    ):
        return list(map(message_of, listed))
    messages: list[Message] = []
    for given in (split for whole in listed for split in _with_results_apart(whole)):
        message = message_of(given)
        # Calls that stand as messages of their own are one turn, with any reply just before them.
        if (
            messages
            and _role_name(given) in _CALL_ROLES
            and messages[-1].role == "assistant"
            and messages[-1].weight == message.weight
        ):
            turn = messages.pop()
            extras = {**(message.extras or {}), **(turn.extras or {})} or None
            calls, unread = turn.calls + message.calls, turn.unread + message.unread
            message = replace(turn, calls=calls, extras=extras, unread=unread, is_plain=False)
        messages.append(message)
    return messages


def _role_name(given: dict[str, Any]) -> str:
    names = (value for key, value in given.items() if key.strip().lower() in ("role", "from") and not is_null(value))
    return str(next(names, "")).strip().lower()


def _with_results_apart(given: Any) -> list[Any]:
    """Make a message of each part of the type "tool_result", which some data sets put in a turn of the user's."""
    parts = given.get("content") if isinstance(given, dict) else None
    if not isinstance(parts, list) or not any(_type_of(part) == "tool_result" for part in parts):
        return [given]
    others = [part for part in parts if _type_of(part) != "tool_result"]
    shared = {} if others else {key: value for key, value in given.items() if key != "content"}
    results = [
        {
            **shared,
            "content": "",
            **_without(part, "type", "tool_use_id"),
            "role": "tool",
            "tool_call_id": part.get("tool_use_id"),
        }
        for part in parts
        if _type_of(part) == "tool_result"
    ]
    return results + ([given | {"content": others}] if others else [])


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
    if not (named_role := str(_pop_first(rest, "role", "from") or "").strip().lower()):
        raise BadChat(
            f'a message has no "role", but the keys {brief(list(given))}. Write a transform that gives each turn a '
            '"role" and a "content".'
        )
    if (role := _ROLES.get(named_role)) is None:
        raise BadChat(f"a message has the role {brief(named_role)}. Use one of: {', '.join(_ROLES)}.")
    content, read = _pop_first(rest, "content", "value"), _Contents()
    weight = read.pop_weight(rest)
    for key in _REASONING_KEYS:
        read.add_reasoning(key, rest.pop(key, ""))
    for key in ("tool_calls", "function_call"):
        read.add_calls(rest.pop(key, None))
    if (
        isinstance(content, list)
        and named_role not in _CALL_ROLES
        and (role != "tool" or all(_type_of(part) == "text" for part in content))
    ):
        content = read.add_parts(content)
    elif isinstance(content, list | dict) and (role == "tool" or named_role in _CALL_ROLES):
        content = json_text(content)
    elif content is not None:
        content = text_of(content)
    elif not read.calls:
        raise BadChat(f"a message of the {role} has no content. Fix or remove the row.")
    inline, reasoning = None, read.reasoning
    if role == "assistant" and not reasoning and content and (found := _inline_reasoning(content)):
        if read.masked:
            raise BadChat("a reply has both <think> and parts with no loss. Give its reasoning a key of its own.")
        reasoning, inline, content = found[2], (found[1], found[3]), content[found.end() :]
    if named_role in _CALL_ROLES:
        read.add_calls(content)
        content = ""
    if role != "assistant" and (read.calls or reasoning):
        raise BadChat(f"a message of the {role} has a call or reasoning, as only a reply may. Fix or remove the row.")
    masked = tuple(read.masked) if role == "assistant" else ()
    if masked and sum(stop - start for start, stop in masked) == len(content or "") and not (read.calls or reasoning):
        weight, masked = 0.0, ()
    is_plain = not (reasoning or inline or read.calls or rest or masked or read.unread)
    calls, unread = tuple(read.calls), tuple(read.unread)
    return Message(role, content, weight, reasoning, inline, calls, rest or None, is_plain, masked, unread)


@dataclass
class _Contents:
    """Gathers what one message holds, from its keys and its parts."""

    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    masked: list[tuple[int, int]] = field(default_factory=list)
    unread: list[Unread] = field(default_factory=list)

    def pop_weight(self, fields: dict[str, Any]) -> float:
        """Remove every mark of loss, and return 0 if any says that there is none."""
        weights = {key: fields.pop(key) for key in _WEIGHT_KEYS if has_value(fields.get(key))}
        for key, weight in weights.items():
            if not is_false(weight) and str(weight).strip().lower() not in ("true", "1", "1.0"):
                self.unread.append(Unread(key, weight, why="is a weight other than 0 or 1"))
        is_masked = has_value(masked := fields.pop("masked", None)) and not is_false(masked)
        return 0.0 if is_masked or any(map(is_false, weights.values())) else 1.0

    def add_reasoning(self, key: str, value: Any) -> None:
        """The first key that has any counts."""
        if isinstance(value, list):
            inner = _Contents(unread=self.unread)
            value = inner.add_parts(value) + inner.reasoning
        if (text := text_of(value, key)) and self.reasoning not in ("", text):
            self.unread.append(Unread(key, text))
        self.reasoning = self.reasoning or text

    def add_parts(self, parts: list[Any]) -> str:
        """Take the reasoning and the calls out of a list of typed parts, and return its text."""
        content, thought = "", ""
        for part in ({"type": "text", "text": part} if isinstance(part, str) else part for part in parts):
            if (kind := _type_of(part)) not in ("text", "reasoning", "thinking", "tool_call", "tool_use"):
                raise BadChat(f"a message has a part that is not text: {brief(part)}. Drop it with a transform.")
            rest = {key: value for key, value in part.items() if key != "type" and value is not None}
            value = _pop_first(rest, "text", "value", kind)
            if kind in ("tool_call", "tool_use"):
                self.add_calls(part if value is None else value)
                rest = {} if value is None else rest
            elif kind == "text":
                start, content = len(content), content + text_of(value)
                self.masked += [] if self.pop_weight(rest) or start == len(content) else [(start, len(content))]
            else:
                thought += text_of(value)
            self.unread += itertools.starmap(Unread, rest.items())
        self.add_reasoning("content", thought)
        return content

    def add_calls(self, value: Any) -> None:
        found = parsed(value, "a tool call") or []
        for given in found if isinstance(found, list) else [found]:
            self._add_call(parsed(given, "a tool call"))

    def _add_call(self, given: Any) -> None:
        function = (given.get("function") or given) if isinstance(given, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise BadChat(f'{brief(given)} is no tool call with a "name". Fix or remove the row.')
        rest = {key: value for key, value in _without(given | function, *_ABOUT_A_CALL).items() if value is not None}
        arguments = _pop_first(rest, "arguments", "parameters", "args", "input")
        if rest and arguments is None:
            raise BadChat(
                f'the call {brief(given)} has no "arguments", but other keys. Rename the one that holds them.'
            )
        self.unread += itertools.starmap(Unread, rest.items())
        as_given = None
        for _ in range(2):  # some data sets encode them twice
            if isinstance(arguments, str):
                as_given, arguments = (
                    arguments if arguments.strip() else None,
                    parsed(arguments, "the arguments of a call"),
                )
        if not isinstance(arguments or {}, dict):
            raise BadChat(f"the arguments of a call are {brief(arguments)}, and no mapping. Fix or remove the row.")
        self.calls.append(Call(function["name"], arguments or {}, as_given, given.get("id")))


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


def _type_of(part: Any) -> Any:
    return part.get("type") if isinstance(part, dict) else None


def _without(fields: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key not in keys}
