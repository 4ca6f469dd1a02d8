"""The rule: a reply is trained in the context that an inference server would give it, on what the model must write.

The context is the template's text for the messages before it, with the generation prompt. The reply is what the
finished turn adds to that, through the token that stops generation. All texts here have marks for special tokens.
"""

import os
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from lm_datamodule.base.errors import ConfigError
from lm_datamodule.encoding.chats.guard import Guard, missing_tokens_problem
from lm_datamodule.encoding.chats.messages import BadChat, Message, json_text
from lm_datamodule.encoding.chats.template import (
    ANSWER,
    ANSWERED,
    ARGUMENT,
    ASKED,
    CALLED,
    QUESTION,
    RESULT,
    RETURNED,
    TOOLS,
    ChatTemplate,
    Written,
)
from lm_datamodule.encoding.tokenizer import MARK, MARK_START

_TAG = re.compile(rf"{MARK.pattern}|<[^<>]*>")
_WORD = re.compile(r"\w+")
_ANCHOR, _STAND_IN = "zqanchorqz", "zqearlierqz"
_NO_STOP = (
    "the chat template puts no special token right after a reply, so a model could not learn to stop. "
    "Give a chat_template that ends each reply with one, such as eos_token."
)


class Reply(NamedTuple):
    """One reply under the rule."""

    context: str
    text: str
    """The text that has loss."""
    trailer: str
    """What the template writes after the stop token."""
    lacks_prompt: bool
    """Whether the generation prompt ends in text that this reply lacks. The context leaves that text out."""


class _Ending(NamedTuple):
    """How a template ends a finished reply."""

    trailer: str = ""
    next_role: str = ""
    """For a template that writes no stop token: the start of the user's next turn, at which generation stops."""
    next_role_after_call: str = ""


class Replies:
    """Applies the rule with one template."""

    def __init__(self, template: ChatTemplate, guard: Guard) -> None:
        self.template, self._guard = template, guard

    def render(self, messages: Sequence[Written], tools: list[Any] | None, prompts: bool = False) -> str:
        return self._guard.mark(self.template.render(messages, tools, prompts))

    def finished(self, messages: Sequence[Written], tools: list[Any] | None) -> str:
        """Return the text of a whole chat, with the stop token of its last reply even if the template omits it."""
        return self.render(messages, tools) + self._unwritten_stop(messages[-1])

    def last(self, messages: Sequence[Written], tools: list[Any] | None, finished: str | None = None) -> Reply:
        """Return the reply that these messages end with. Pass their `finished` text if it is at hand."""
        prompt = self.render(messages[:-1], tools, prompts=True)
        finished = finished or self.finished(messages, tools)
        shared = _shared_length(prompt, finished)
        if self._generation_prompt.endswith(prompt[shared:]):
            return self._split_at_stop(prompt[:shared], finished[shared:], shared < len(prompt))
        # The history differs too. So compare only what follows the message before the reply.
        prompt_end, finished_end = self._render_tails(messages, tools)
        if not prompt.endswith(prompt_end):
            raise BadChat("the chat template hides where a reply starts. Give another chat_template.")
        reply = self._align(prompt_end, finished_end)
        return reply._replace(context=prompt[: len(prompt) - len(prompt_end)] + reply.context)

    def last_with_short_context(self, messages: Sequence[Written], tools: list[Any] | None) -> Reply:
        """Return the last reply, with only what follows the message before it as its context."""
        return self._align(*self._render_tails(messages, tools))

    def last_since(self, before: Sequence[Written], messages: Sequence[Written], tools: list[Any] | None) -> Reply:
        """For messages that run from one reply to another: return the last, with what lies between as its context."""
        earlier, *later = messages
        reply = self.last([*before, _stand_in(earlier), *later], tools)
        _, found, rest = reply.context.rpartition(_STAND_IN)
        if not found:
            raise BadChat('the chat template leaves out an earlier reply. Set history="exact", or fix chat_template.')
        return reply._replace(context=self._after_closing(rest, "tool_calls" in earlier))

    def refuse_missing_stop(self) -> None:
        """Raise if no special token follows a made-up reply. That is a fault of the template or the tokenizer."""
        whole = self._trial([ASKED, ANSWERED])
        _, answer, ending = whole.rpartition(ANSWER)
        if answer and not MARK.search(ending) and not self._ending.next_role:
            raise ConfigError(missing_tokens_problem(whole, ending) or _NO_STOP[0].upper() + _NO_STOP[1:])

    def refuse_cut_content(self, message: Message, reply: Reply) -> None:
        """Raise if the reply lacks some of the message's content.

        Some templates drop all that comes before a closing tag. They may also trim or escape, so words are compared.
        """
        if message.content and message.content.strip() not in reply.text:
            text, at = reply.text.lower(), 0
            for word in _WORD.findall(self._guard.mark(message.content).lower()):
                if (at := text.find(word, at)) < 0:
                    raise BadChat("the chat template leaves out some of a reply's content. Give another chat_template.")
                at += len(word)

    def _align(self, prompt_end: str, finished_end: str) -> Reply:
        """Find the reply by comparing two texts that both start where the message before the reply ends."""
        shared, opening = _shared_length(prompt_end, finished_end), self._generation_prompt
        if opening.endswith(prompt_end[shared:]):
            return self._split_at_stop(prompt_end[:shared], finished_end[shared:], shared < len(prompt_end))
        # That message is closed in another way once a reply follows it. The reply's own turn opens as ever.
        header = MARK.match(opening.lstrip())
        if header is None or not prompt_end.endswith(opening) or header[0] not in finished_end:
            raise BadChat("the chat template joins a reply to the message before it. Give another chat_template.")
        reply = self._align(opening.lstrip(), finished_end[finished_end.index(header[0]) :])
        return reply._replace(context=prompt_end[: len(prompt_end) - len(opening.lstrip())] + reply.context)

    def _render_tails(self, messages: Sequence[Written], tools: list[Any] | None) -> tuple[str, str]:
        """Return what follows the message before the reply: in the reply's prompt, and in the finished chat."""
        *earlier, before, reply = messages
        content = before.get("content", "")
        anchor = _ANCHOR if isinstance(content, str) else [{"type": "text", "text": _ANCHOR}]
        anchored = before | {"content": content + anchor}
        prompt = self.render([*earlier, anchored], tools, prompts=True)
        finished = self.finished([*earlier, anchored, reply], tools)
        if _ANCHOR not in prompt or _ANCHOR not in finished:
            raise BadChat("the chat template leaves out the message before a reply. Give another chat_template.")
        return prompt.rpartition(_ANCHOR)[2], finished.rpartition(_ANCHOR)[2]

    def _after_closing(self, history: str, has_calls: bool) -> str:
        """For a text that starts at the last word of an earlier reply: return what follows the end of that reply."""
        marks, end = list(MARK.finditer(history)), 0
        for mark, closing in zip(marks, self._closings[has_calls]):
            if mark[0] != closing:
                break
            end = mark.end()
        if not end and marks and not self._ending.next_role:  # history has another token in place of the stop
            end = marks[0].end()
        return history[end:]

    def _split_at_stop(self, context: str, written: str, lacks_prompt: bool) -> Reply:
        text = written.removesuffix(self._ending.trailer).rstrip()
        if not MARK.fullmatch(text, max(0, text.rfind(MARK_START))):
            raise BadChat(_NO_STOP)
        return Reply(context, text, written[len(text) :], lacks_prompt)

    def _unwritten_stop(self, message: Written) -> str:
        ending = self._ending
        stop = ending.next_role_after_call if "tool_calls" in message else ending.next_role
        return stop if message["role"] == "assistant" else ""

    def _trial(self, messages: Sequence[Message], tools: list[Any] | None = None, prompts: bool = False) -> str:
        return self._guard.mark(self.template.trial(messages, tools, prompts))

    @cached_property
    def _generation_prompt(self) -> str:
        without, whole = self._trial([ASKED]), self._trial([ASKED], prompts=True)
        return whole[_shared_length(whole, without) :]

    @cached_property
    def _closings(self) -> list[list[str]]:
        """The special tokens after the last word of a reply, through its stop: for one of text, and for a call."""
        closings = []
        for reply, tools, word in ((ANSWERED, None, ANSWER), (CALLED, TOOLS, ARGUMENT)):
            text = self._trial([ASKED, reply], tools) + self._unwritten_stop(self.template.written([reply])[0])
            closing = text.rpartition(word)[2].removesuffix(self._ending.trailer)
            closings.append([mark[0] for mark in MARK.finditer(closing)])
        return closings

    @cached_property
    def _ending(self) -> _Ending:
        at_end = self._trial([ASKED, ANSWERED]).rpartition(ANSWER)[2]
        within = self._trial([ASKED, ANSWERED, ASKED], prompts=True).rpartition(ANSWER)[2].partition(QUESTION)[0]
        if marks := list(MARK.finditer(at_end)):
            # The last token stops generation, unless the template always goes on to open another turn.
            tokenizer = self._guard.tokenizer
            is_last = within.startswith(at_end.rstrip()) or marks[-1][0] == tokenizer.mark(tokenizer.eos_token)
            stop = marks[-1] if is_last else marks[0]
            return _Ending(at_end[stop.end() :])
        called = self._trial([ASKED, CALLED], TOOLS).rpartition(ARGUMENT)[2]
        returned = self._trial([ASKED, CALLED, RETURNED], TOOLS, True).rpartition(ARGUMENT)[2].partition(RESULT)[0]
        next_role = _first_token(within.removeprefix(at_end))
        return _Ending("", next_role, _first_token(returned.removeprefix(called)) or next_role)


def _stand_in(reply: Written) -> Written:
    """Return a reply like this one, whose last word can be found wherever the template puts it."""
    if "tool_calls" not in reply:
        has_parts = isinstance(reply.get("content"), list)
        return reply | {"content": [{"type": "text", "text": _STAND_IN}] if has_parts else _STAND_IN}
    calls = []
    for call in reply["tool_calls"]:
        function, arguments = call["function"], {"key": _STAND_IN}
        written = json_text(arguments) if isinstance(function["arguments"], str) else arguments
        calls.append(call | {"function": function | {"arguments": written}})
    return reply | {"tool_calls": calls}


def _first_token(text: str) -> str:
    """Return the special token that the text starts with and any whitespace before it, or "" if there is none."""
    found = MARK.search(text)
    return text[: found.end()] if found and not text[: found.start()].strip() else ""


def _shared_length(prompt: str, finished: str) -> int:
    """Return the length of their common prefix, cut back so that it does not end inside a token or a tag."""
    if finished.startswith(prompt):
        return len(prompt)
    start = max(0, len(prompt) - 256)  # they seldom part sooner, and `commonprefix` is slow
    if not finished.startswith(prompt[:start]):
        start = 0
    shared = start + len(os.path.commonprefix([prompt[start:], finished[start : len(prompt)]]))
    for tag in _TAG.finditer(prompt, max(0, shared - 64)):
        if tag.start() < shared < tag.end():
            return tag.start()
    return shared
