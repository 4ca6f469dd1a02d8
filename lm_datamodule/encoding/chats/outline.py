"""What a template does with all chats of one outline: the same roles and fields, whatever their text.

Each outline is judged once, on a made-up chat in which every field is a different word.
"""

import contextlib
import functools
from dataclasses import replace
from typing import Any, NamedTuple

from lm_datamodule.base.errors import brief
from lm_datamodule.encoding.chats.examples import Example, ExampleMaker, TooManyReplies
from lm_datamodule.encoding.chats.kept_history import with_history_kept
from lm_datamodule.encoding.chats.messages import THINK_TAGS, BadChat, Call, Message
from lm_datamodule.encoding.chats.records import Conversation
from lm_datamodule.encoding.chats.replies import Replies
from lm_datamodule.encoding.chats.template import TOOL, TOOLS

_ANOTHER = "Give another chat_template."
_FIX_THE_RECORD = "Fix the row, or give another chat_template."
_FIXES = {
    "reasoning": "Set reasoning=False to train without it, or give template_options or a chat_template that keep it.",
    "tools": "Set tools=None to train without it, or give another chat_template.",
    "system": "Set system=None to train without it, or give another chat_template.",
}

_MessageOutline = tuple[str, bool, bool, bool, bool, int]
"""A message's role, whether it has content, loss, reasoning and inline tags, and its number of calls."""


class _Verdict(NamedTuple):
    """What a template does with the chats of one outline."""

    problem: str | None
    is_one_example: bool


class Outlines:
    """Makes each chat's examples in the quickest way that is right for its outline, and refuses what would be lost."""

    def __init__(self, replies: Replies, keeps_history: bool, max_replies: int) -> None:
        self.replies, self._maker, self._keeps_history = replies, ExampleMaker(replies, max_replies), keeps_history
        self._cached_verdict = functools.lru_cache(maxsize=4096)(self._judge)

    def examples(self, chat: Conversation) -> list[Example]:
        outline = [
            (m.role, bool(m.content), bool(m.weight), bool(m.reasoning), bool(m.inline), len(m.calls))
            for m in chat.messages
        ]
        problem, is_one_example = self._cached_verdict(tuple(outline), bool(chat.tools), chat.has_system_column)
        if problem is not None:
            raise BadChat(problem)
        try:
            example = self._maker.at_once(chat.messages, chat.tools) if is_one_example else None
            examples = [example] if example else self._reply_by_reply(chat.messages, chat.tools)
        except BadChat as error:
            raise BadChat(_with_a_fix(error, _FIX_THE_RECORD)) from None
        if chat.tools:
            _refuse_lost_parameters(chat.tools, examples[0].text)
        return examples

    def _reply_by_reply(self, messages: list[Message], tools: list[Any] | None) -> list[Example]:
        if self._keeps_history:
            return [with_history_kept(messages, tools, self.replies)]
        return self._maker.reply_by_reply(messages, tools)

    def _judge(self, outline: tuple[_MessageOutline, ...], has_tools: bool, has_system_column: bool) -> _Verdict:
        messages = [_made_up_message(number, *fields) for number, fields in enumerate(outline)]
        tools = TOOLS if has_tools else None
        with contextlib.suppress(BadChat):  # the rule itself says below what is wrong, if anything is
            example = self._maker.at_once(messages, tools)
            if example is not None and self._maker.agrees_with_the_rule(example, messages, tools):
                return _Verdict(_find_lost_field([example], messages, has_tools, has_system_column), True)
        try:
            examples = self._reply_by_reply(messages, tools)
        except BadChat as error:
            return _Verdict(_with_a_fix(error, self._suggest_fix(messages, tools, has_system_column)), False)
        return _Verdict(_find_lost_field(examples, messages, has_tools, has_system_column), False)

    def _suggest_fix(self, messages: list[Message], tools: list[Any] | None, has_system_column: bool) -> str:
        """Suggest an option to drop, if the template takes the chat without that one thing."""
        chat_without = {
            "system": (messages[1:] if has_system_column else messages, tools),
            "reasoning": ([replace(message, reasoning="", inline=None) for message in messages], tools),
            "tools": (messages, None),
        }
        for option, chat in chat_without.items():
            if chat != (messages, tools) and self.replies.template.trial(*chat):
                return f"It cannot hold the {option}. {_FIXES[option]}"
        return _FIX_THE_RECORD


def _refuse_lost_parameters(tools: list[Any], text: str) -> None:
    """Some data sets list a tool's parameters with no schema around them, and some templates then print none."""
    for tool in tools:
        parameters = tool["function"].get("parameters") if isinstance(tool.get("function"), dict) else None
        if not isinstance(parameters, dict) or "properties" in parameters:
            continue
        for name, schema in parameters.items():
            if isinstance(schema, dict) and schema and name.isidentifier() and name not in text:
                raise BadChat(
                    f"the chat template leaves out the parameter {brief(name)} of a tool. Give the parameters as a "
                    'JSON schema with "properties", or set tools=None.'
                )


def _with_a_fix(error: BadChat, fix: str) -> str:
    has_fix = isinstance(error, TooManyReplies) or "chat_template" in str(error)
    return str(error) if has_fix else f"{error} {fix}"


def _made_up_message(
    number: int, role: str, has_content: bool, has_loss: bool, has_reasoning: bool, is_inline: bool, calls: int
) -> Message:
    return Message(
        role,
        f"zq{number}textqz" if has_content else "",
        has_loss,
        f"zq{number}thoughtqz" if has_reasoning else "",
        THINK_TAGS if is_inline else None,
        tuple(Call(f"zq{number}call{i}qz", {"key": f"zq{number}value{i}qz"}) for i in range(calls)),
    )


def _lacks(text: str, word: str, start: int, stop: int) -> bool:
    """It searches from the end, near which the word should be, so that a long chat takes linear time."""
    return text.rfind(word, start, stop) < 0


def _find_lost_field(
    examples: list[Example], messages: list[Message], has_tools: bool, has_system_column: bool
) -> str | None:
    """Describe the first field of a made-up chat that its examples lack, if there is one.

    Each reply must hold all its fields, and its context all that has been said since the reply before.
    """
    start = 0
    for text, span in ((example.text, span) for example in examples for span in example.spans):
        for number in range(start, span.message + 1):
            message, is_reply = messages[number], number == span.message
            shown = (span.start, span.stop) if is_reply else (0, span.start)
            place = f"message {number + 1 - has_system_column} ({message.role})"
            if any(_lacks(text, word, *shown) for call in message.calls for word in (call.name, call.arguments["key"])):
                which = "the tool call" if len(message.calls) == 1 else f"some of the {len(message.calls)} tool calls"
                return f"the chat template leaves out {which} of {place}. {_ANOTHER}"
            if (is_reply or not message.calls) and _lacks(text, str(message.content), *shown):
                if has_system_column and not number:
                    return f"the chat template leaves out the system prompt. {_FIXES['system']}"
                beside = ", beside its call" if message.calls else ""
                return f"the chat template leaves out the content of {place}{beside}. {_ANOTHER}"
            if is_reply and _lacks(text, message.reasoning, *shown):
                return f"the chat template leaves out the reasoning of {place}. {_FIXES['reasoning']}"
        if has_tools and text.find(TOOL, 0, span.start) < 0:
            return f"the chat template leaves out the list of tools. {_FIXES['tools']}"
        start = span.message + 1
    return None
