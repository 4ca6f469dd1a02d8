"""What a template does with all chats of one outline: the same roles and fields, whatever their text.

It is found out once for each outline, on a made-up chat in which every field is a word of its own.
"""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from lm_datamodule.base.errors import brief
from lm_datamodule.encoding.chats.examples import Example, ExampleMaker
from lm_datamodule.encoding.chats.messages import THINK_TAGS, BadChat, Call, Message
from lm_datamodule.encoding.chats.rows import Conversation
from lm_datamodule.encoding.chats.template import TOOL, TOOLS

_ANOTHER = "Give another chat_template."
_FIXES = {
    "reasoning": "Set reasoning=False to train without it, or give template_options or a chat_template that keep it.",
    "tools": "Set tools=None to train without it, or give another chat_template.",
    "system": "Set system=None to train without it, or give another chat_template.",
}

Outline = tuple[tuple[tuple[str, bool, bool, bool, bool, int], ...], bool, bool]
"""For each message: its role, whether it has content, loss, reasoning and inline tags, and its number of calls.
Then whether there are tools, and whether the first message is from the system column."""


class _Verdict(NamedTuple):
    """On one outline."""

    problem: str | None
    is_one_example: bool


class Outlines:
    """Makes each chat's examples in the quickest way that is right for its outline, and refuses what would be lost."""

    def __init__(self, maker: ExampleMaker) -> None:
        self._maker = maker
        self._verdict = functools.lru_cache(maxsize=4096)(self._judge)

    def examples(self, chat: Conversation) -> list[Example]:
        fields = tuple(
            [
                (m.role, bool(m.content), bool(m.weight), bool(m.reasoning), bool(m.inline), len(m.calls))
                for m in chat.messages
            ]
        )
        problem, is_one_example = self._verdict((fields, bool(chat.tools), chat.has_system_column))
        if problem is not None:
            raise BadChat(problem)
        try:
            example = self._maker.at_once(chat.messages, chat.tools) if is_one_example else None
            examples = [example] if example else self._maker.reply_by_reply(chat.messages, chat.tools)
        except BadChat as error:
            raise BadChat(_with_a_fix(str(error), "Fix the row, or give another chat_template.")) from None
        if chat.tools and (
            lost := next((name for name in _parameters(chat.tools) if name not in examples[0].text), None)
        ):
            raise BadChat(
                f"the chat template leaves out the parameter {brief(lost)} of a tool. Give the parameters as a JSON "
                'schema with "properties", or set tools=None.'
            )
        return examples

    def _judge(self, outline: Outline) -> _Verdict:
        fields, has_tools, has_system_column = outline
        messages, tools = [_made_up(number, *own) for number, own in enumerate(fields)], TOOLS if has_tools else None
        try:
            example = self._maker.at_once(messages, tools)
            if example is not None and self._maker.agrees_with_the_rule(example, messages, tools):
                return _Verdict(_lost([example], messages, has_tools, has_system_column), True)
        except BadChat:
            pass  # the rule itself says what is wrong, if anything is
        try:
            return _Verdict(
                _lost(self._maker.reply_by_reply(messages, tools), messages, has_tools, has_system_column), False
            )
        except BadChat as error:
            lost = self._lost_if_lenient(messages, tools, has_system_column)
            return _Verdict(_with_a_fix(str(error), lost or "Fix the row, or give another chat_template."), False)

    def _lost_if_lenient(self, messages: list[Message], tools: list[Any] | None, has_system_column: bool) -> str | None:
        """The fix, if the template takes the chat once one thing is dropped."""
        ways = {
            "system": (messages[has_system_column:], tools),
            "reasoning": ([replace(message, reasoning="", inline=None) for message in messages], tools),
            "tools": (messages, None),
        }
        tried = (option for option, way in ways.items() if way != (messages, tools) and self._takes(*way))
        return next((f"It cannot hold the {option}. {_FIXES[option]}" for option in tried), None)

    def _takes(self, messages: list[Message], tools: list[Any] | None) -> bool:
        return bool(self._maker.replies.template.trial(messages, tools))


def _parameters(tools: list[Any]) -> Iterator[str]:
    """Their names. Some data sets list them with no schema around them, and some templates then print none."""
    for tool in tools:
        given = tool["function"].get("parameters") if isinstance(tool.get("function"), dict) else None
        if isinstance(given, dict) and "properties" not in given:
            yield from (name for name, own in given.items() if isinstance(own, dict) and own and name.isidentifier())


def _with_a_fix(problem: str, fix: str) -> str:
    return problem if "chat_template" in problem else f"{problem} {fix}"


def _made_up(
    number: int, role: str, has_content: bool, has_loss: bool, reasons: bool, is_inline: bool, calls: int
) -> Message:
    return Message(
        role,
        f"zq{number}textqz" if has_content else "",
        has_loss,
        f"zq{number}thoughtqz" if reasons else "",
        THINK_TAGS if is_inline else None,
        tuple(Call(f"zq{number}call{i}qz", {"key": f"zq{number}value{i}qz"}) for i in range(calls)),
    )


def _lost(examples: list[Example], messages: list[Message], has_tools: bool, has_system_column: bool) -> str | None:
    """Each reply must hold all its fields, and its context all that has been said since the reply before."""
    start = 0
    for text, span in ((example.text, span) for example in examples for span in example.spans):
        for number in range(start, span.message + 1):
            message, is_reply = messages[number], number == span.message
            shown = text[span.start : span.stop] if is_reply else text[: span.start]
            place = f"message {number + 1 - has_system_column} ({message.role})"
            if not all(call.name in shown and call.arguments["key"] in shown for call in message.calls):
                which = "the tool call" if len(message.calls) == 1 else f"some of the {len(message.calls)} tool calls"
                return f"the chat template leaves out {which} of {place}. {_ANOTHER}"
            if (is_reply or not message.calls) and str(message.content) not in shown:
                if has_system_column and not number:
                    return f"the chat template leaves out the system prompt. {_FIXES['system']}"
                beside = ", beside its call" if message.calls else ""
                return f"the chat template leaves out the content of {place}{beside}. {_ANOTHER}"
            if is_reply and message.reasoning not in shown:
                return f"the chat template leaves out the reasoning of {place}. {_FIXES['reasoning']}"
        if has_tools and TOOL not in text[: span.start]:
            return f"the chat template leaves out the list of tools. {_FIXES['tools']}"
        start = span.message + 1
    return None
