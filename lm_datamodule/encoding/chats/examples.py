"""Turns a chat into examples. Replies share an example for as long as the context of each extends the one before."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from lm_datamodule.encoding.chats.messages import BadChat, Message
from lm_datamodule.encoding.chats.replies import Replies
from lm_datamodule.encoding.chats.template import ANSWER, ANSWERED, ASKED, Written


class Span(NamedTuple):
    """The targets of one reply, as a range of its example's text."""

    message: int
    start: int
    stop: int
    lacks_prompt: bool


class Example(NamedTuple):
    """A text with marks for its special tokens, and the replies in it that have loss."""

    text: str
    spans: list[Span]


class TooManyReplies(BadChat):
    """Its message has the fix already."""


def replies_with_loss(messages: Sequence[Message]) -> list[int]:
    """A reply that opens the chat has none, since it has no context that a server gives."""
    return [number for number, message in enumerate(messages) if number and message.has_loss]


class ExampleMaker:
    """Makes the examples of chats with one template."""

    def __init__(self, replies: Replies, max_replies: int) -> None:
        self._replies, self._max_replies = replies, max_replies

    def reply_by_reply(self, messages: Sequence[Message], tools: list[Any] | None) -> list[Example]:
        """Apply the rule as it stands, which renders the chat twice for each reply."""
        written = self._replies.template.written(messages)
        whole = self._replies.finished(written, tools)
        examples: list[Example] = []
        so_far, numbers = "", replies_with_loss(messages)
        final = self._replies.last(written[: numbers[-1] + 1], tools) if len(numbers) > self._max_replies else None
        for number in numbers:
            if final and not final.context.startswith(so_far):
                raise TooManyReplies(
                    f"the template divides this chat of {len(numbers):,} replies. Its examples repeat the history, so "
                    f'the limit is {self._max_replies}. Set history="kept" on Chat, or train_on="last", or raise '
                    "max_replies, with which a stored run goes on as it began."
                )
            reply = self._replies.last(written[: number + 1], tools, whole if number == len(messages) - 1 else None)
            self._replies.refuse_cut_content(messages[number], reply)
            extends_last_example = examples and reply.context.startswith(so_far)
            earlier_spans = examples.pop().spans if extends_last_example else []
            so_far = reply.context + reply.text
            span = Span(number, len(reply.context), len(so_far), reply.lacks_prompt)
            examples.append(Example(so_far + reply.trailer, [*earlier_spans, span]))
        if whole.startswith(so_far):  # the last example keeps any messages that follow its last reply
            spans = examples.pop().spans if examples else []
            examples.append(Example(whole, spans))
        return examples

    def at_once(self, messages: Sequence[Message], tools: list[Any] | None) -> Example | None:
        """Make one example from one rendering. Return None unless each reply stands in it as it is written alone.

        That does not show that the rest of the history stays as it is. `agrees_with_the_rule` does.
        """
        written = self._replies.template.written(messages)
        whole = self._replies.finished(written, tools)
        spans, searched = [], 0
        for number, message in enumerate(messages):
            if number == 0 or message.role != "assistant":
                continue
            is_plain = message.is_plain and messages[number - 1].role == "user"
            span = self._find_plain_reply(message.content or "", number, whole, searched) if is_plain else None
            span = span or self._find_reply(messages, written, number, tools, whole, searched)
            if span is None:
                return None
            searched = span.stop
            if message.weight:
                spans.append(span)
        return Example(whole, spans)

    def agrees_with_the_rule(self, example: Example, messages: Sequence[Message], tools: list[Any] | None) -> bool:
        """Check the example against the rule on its first two replies, its last two and one between."""
        written, spans = self._replies.template.written(messages), example.spans
        for span in {*spans[:2], *spans[len(spans) // 2 :][:1], *spans[-2:]}:
            reply = self._replies.last(written[: span.message + 1], tools)
            if (reply.context, reply.text) != (example.text[: span.start], example.text[span.start : span.stop]):
                return False
        return True

    def _find_plain_reply(self, content: str, number: int, whole: str, after: int) -> Span | None:
        """Find a reply of nothing but text without rendering it: it is the made-up reply with other content."""
        lead, opening, closing, lacks_prompt = self._plain_form
        if not closing:
            return None
        for printed in (content, content.strip()):
            text = f"{lead}{opening}{printed}{closing}"
            if (at := whole.find(text, after)) >= 0:
                return Span(number, at + len(lead), at + len(text), lacks_prompt)
        return None

    def _find_reply(
        self, messages: Sequence[Message], written: list[Written], number: int, tools: Any, whole: str, after: int
    ) -> Span | None:
        """Find any reply, by rendering it after just the user's last message and any call whose result it follows."""
        earlier = range(number - 1, -1, -1)
        asked = next((i for i in earlier if messages[i].role == "user"), 0)
        called = next((i for i in earlier if i == asked or messages[i].role == "assistant"), asked)
        excerpt = [written[asked], *written[max(called, asked + 1) : number + 1]]
        try:
            reply = self._replies.last_with_short_context(excerpt, tools)
        except BadChat:
            return None
        self._replies.refuse_cut_content(messages[number], reply)
        if (at := whole.find(reply.context + reply.text, after)) < 0:
            return None
        start = at + len(reply.context)
        return Span(number, start, start + len(reply.text), reply.lacks_prompt)

    @cached_property
    def _plain_form(self) -> tuple[str, str, str, bool]:
        """What leads up to a reply, and what the reply has before and after its content."""
        try:
            reply = self._replies.last_with_short_context(self._replies.template.written([ASKED, ANSWERED]), None)
        except BadChat:
            return "", "", "", False
        opening, _, closing = reply.text.partition(ANSWER)
        return reply.context, opening, closing, reply.lacks_prompt
