"""A chat template, and the dialect of messages that it takes, which is learnt by trying."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

from lm_datamodule.base.errors import ConfigError
from lm_datamodule.encoding.chats.jinja import compile_template
from lm_datamodule.encoding.chats.messages import BadChat, Call, Message, are_plain, json_text

Written = dict[str, Any]
"""A message as the template is given it."""

# Made-up words for trial chats. Lower-case letters pass unchanged through any escaping that a template may do.
QUESTION, ANSWER, THOUGHT = "zqaskqz", "zqsayqz", "zqmuseqz"
ARGUMENT, RESULT, TOOL = "zqvalueqz", "zqresultqz", "zqtoolqz"
_PARAMETERS = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "A key."}},
    "required": ["key"],
}
TOOLS = [{"type": "function", "function": {"name": TOOL, "description": "A tool.", "parameters": _PARAMETERS}}]
ASKED, ANSWERED = Message("user", QUESTION), Message("assistant", ANSWER)
CALLED, RETURNED = Message("assistant", "", calls=(Call(TOOL, {"key": ARGUMENT}),)), Message("tool", RESULT)


class _CallForm(NamedTuple):
    """How a template takes a reply that calls a tool."""

    as_text: bool = False
    """Whether the arguments are JSON text, and not a mapping."""
    needs_ids: bool = False
    contents: tuple[str | None, ...] = ("", None)
    """The kinds of empty content that the template takes beside a call. None leaves the key out."""


class ChatTemplate:
    """Renders as transformers' `apply_chat_template` does."""

    def __init__(self, source: str, variables: Mapping[str, Any]) -> None:
        self.source, self._render = source, compile_template(source)
        try:
            now = datetime.fromisoformat(variables["today"]) if "today" in variables else datetime.now()
        except (TypeError, ValueError):
            raise ConfigError('template_options: today must be a date such as "2025-01-31".') from None
        self._variables = {"tools": None, "documents": None, "strftime_now": now.strftime, **variables}

    def render(self, messages: Sequence[Written], tools: list[Any] | None, prompts: bool) -> str:
        """Return the text of the messages. With `prompts`, it ends in the generation prompt."""
        variables = {**self._variables, "messages": messages, "add_generation_prompt": prompts}
        try:
            return self._render(variables | {"tools": tools} if tools else variables)
        except Exception as error:  # a template may raise anything
            raise BadChat(f"the chat template refuses this row ({error}).") from None

    def trial(self, messages: Sequence[Message], tools: list[Any] | None = None, prompts: bool = False) -> str:
        """Return the text of a made-up chat, or "" if the template refuses it."""
        return self._try_render(self.written(messages), tools, prompts)

    def written(self, messages: Sequence[Message]) -> list[Written]:
        """Return the messages in this template's dialect."""
        if not self._takes_parts and are_plain(messages):
            return [{"role": message.role, "content": message.content} for message in messages]
        form = self._call_form if any(message.calls for message in messages) else _CallForm()
        return self._write_all(messages, form)

    def _try_render(self, messages: Sequence[Written], tools: list[Any] | None = None, prompts: bool = False) -> str:
        try:
            return self.render(messages, tools, prompts)
        except BadChat:
            return ""

    def _write_all(self, messages: Sequence[Message], form: _CallForm) -> list[Written]:
        """Write each message, and tie each tool's result to the call that it answers."""
        chat: list[Written] = []
        unanswered: list[Call] = []
        call_numbers = itertools.count()
        for message in messages:
            if message.calls and form.needs_ids:  # some templates take only ids of nine letters or digits
                calls = (call._replace(id=call.id or f"call{next(call_numbers):05}") for call in message.calls)
                message = replace(message, calls=tuple(calls))
            written = self._write_message(message, form)
            if message.role == "assistant":
                unanswered = list(message.calls)
            elif message.role == "tool" and unanswered:
                call = unanswered.pop(0)
                if call.id and (form.needs_ids or not message.extras):
                    written = {"name": call.name, "tool_call_id": call.id} | written
            chat.append(written)
        return chat

    def _write_message(self, message: Message, form: _CallForm) -> Written:
        written, content = {**(message.extras or {}), "role": message.role}, message.content
        if message.inline and self._keeps_inline:
            content = message.whole_content
        elif message.reasoning:
            written[self._reasoning_key or "reasoning_content"] = message.reasoning
        if message.calls:
            written["tool_calls"] = [_written_call(call, form.as_text) for call in message.calls]
            if not content and content not in form.contents:
                content = form.contents[0]
        if content is not None:
            written["content"] = [{"type": "text", "text": content}] if self._takes_parts else content
        return written

    @cached_property
    def _takes_parts(self) -> bool:
        """Whether content must be a list of parts, as for models that also see images."""
        plain = [{"role": message.role, "content": message.content} for message in (ASKED, ANSWERED)]
        parts = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in plain]
        return ANSWER not in self._try_render(plain) and ANSWER in self._try_render(parts)

    @cached_property
    def _call_form(self) -> _CallForm:
        """The first form in which the template shows a call's arguments intact."""

        def works(form: _CallForm) -> bool:
            text = self._try_render(self._write_all([ASKED, CALLED], form), TOOLS)
            is_garbled = f'\\"{ARGUMENT}' in text or "{'key'" in text  # escaped twice, or printed as Python would
            has_result = form.needs_ids or self._try_render(
                self._write_all([ASKED, CALLED, RETURNED], form), TOOLS, True
            )
            return ARGUMENT in text and not is_garbled and bool(has_result)

        for needs_ids, as_text in itertools.product((False, True), repeat=2):
            contents = tuple(empty for empty in ("", None) if works(_CallForm(as_text, needs_ids, (empty,))))
            if contents:
                return _CallForm(as_text, needs_ids, contents)
        return _CallForm()

    @cached_property
    def _reasoning_key(self) -> str | None:
        """The key of a message from which the template prints reasoning, if there is one."""
        for reply in (ANSWERED, CALLED):  # some templates show reasoning only before a call
            question, answer = self.written([ASKED, reply])
            for key in ("reasoning_content", "thinking", "reasoning"):
                if THOUGHT in self._try_render([question, answer | {key: THOUGHT}], TOOLS if reply.calls else None):
                    return key
        return None

    @cached_property
    def _keeps_inline(self) -> bool:
        """Whether <think> may stay in the content: the template has no field for it, or writes the field just so."""
        if self._reasoning_key is None:
            return True
        inline = self.trial([ASKED, Message("assistant", f"<think>{THOUGHT}</think>{ANSWER}")])
        return inline.split() == self.trial([ASKED, replace(ANSWERED, reasoning=THOUGHT)]).split()


def _written_call(call: Call, as_text: bool) -> dict[str, Any]:
    arguments = (call.as_given or json_text(call.arguments)) if as_text else call.arguments
    written = {"type": "function", "function": {"name": call.name, "arguments": arguments}}
    return written if call.id is None else {"id": call.id, **written}
