"""A chat to its examples. Replies share one for as long as the context of each extends the one before."""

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


def trained(messages: Sequence[Message]) -> list[int]:
    """The numbers of the replies that have loss. One that opens the chat has no context that a server could give."""
    return [number for number, message in enumerate(messages) if number and message.has_loss]


class ExampleMaker:
    """Makes the examples of chats with one template."""

    def __init__(self, replies: Replies) -> None:
        self.replies = replies

    def reply_by_reply(self, messages: Sequence[Message], tools: list[Any] | None) -> list[Example]:
        """The rule as it stands, which renders the chat twice for each reply."""
        written = self.replies.template.written(messages)
        whole = self.replies.finished(written, tools)
        examples: list[Example] = []
        so_far = ""
        for number in trained(messages):
            reply = self.replies.last(written[: number + 1], tools, whole if number == len(messages) - 1 else None)
            self.replies.refuse_cut_content(messages[number], reply)
            spans = examples.pop().spans if examples and reply.context.startswith(so_far) else []
            so_far = reply.context + reply.text
            examples.append(
                Example(
                    so_far + reply.trailer, [*spans, Span(number, len(reply.context), len(so_far), reply.lacks_prompt)]
                )
            )
        if whole.startswith(so_far):  # the last example keeps any messages that follow its last reply
            examples[-1:] = [Example(whole, examples[-1].spans if examples else [])]
        return examples

    def at_once(self, messages: Sequence[Message], tools: list[Any] | None) -> Example | None:
        """The same from one rendering, if each reply stands in it just as it would be written on its own.

        That does not show that the rest of the history stays as it is. `agrees_with_the_rule` does.
        """
        written = self.replies.template.written(messages)
        whole, spans, stop = self.replies.finished(written, tools), [], 0
        for number, message in enumerate(messages):
            if message.role != "assistant" or not number:
                continue
            is_plain = message.is_plain and messages[number - 1].role == "user"
            found = self._find_plain(message.content or "", whole, stop) if is_plain else None
            if (found := found or self._find(messages, written, number, tools, whole, stop)) is None:
                return None
            start, stop, lacks_prompt = found
            if message.weight:
                spans.append(Span(number, start, stop, lacks_prompt))
        return Example(whole, spans)

    def agrees_with_the_rule(self, example: Example, messages: Sequence[Message], tools: list[Any] | None) -> bool:
        """Tried on the first two replies, the last two and one between."""
        written, spans = self.replies.template.written(messages), example.spans
        for span in {*spans[:2], *spans[len(spans) // 2 :][:1], *spans[-2:]}:
            reply = self.replies.last(written[: span.message + 1], tools)
            if (reply.context, reply.text) != (example.text[: span.start], example.text[span.start : span.stop]):
                return False
        return True

    def _find_plain(self, content: str, whole: str, after: int) -> tuple[int, int, bool] | None:
        """A reply of nothing but text needs no rendering of its own: it is the made-up one with other content."""
        lead, opening, closing, lacks_prompt = self._plain_form
        if not closing:
            return None
        for own in (content, content.strip()):
            if (at := whole.find(text := f"{lead}{opening}{own}{closing}", after)) >= 0:
                return at + len(lead), at + len(text), lacks_prompt
        return None

    def _find(
        self, messages: Sequence[Message], written: list[Written], number: int, tools: Any, whole: str, after: int
    ) -> tuple[int, int, bool] | None:
        """The reply is rendered after just the user's last message and, if it follows a tool's result, that call."""
        earlier = range(number - 1, -1, -1)
        asked = next((i for i in earlier if messages[i].role == "user"), 0)
        called = next((i for i in earlier if i == asked or messages[i].role == "assistant"), asked)
        try:
            reply = self.replies.last_in_short([written[asked], *written[max(called, asked + 1) : number + 1]], tools)
        except BadChat:
            return None
        self.replies.refuse_cut_content(messages[number], reply)
        at = whole.find(reply.context + reply.text, after)
        start = at + len(reply.context)
        return None if at < 0 else (start, start + len(reply.text), reply.lacks_prompt)

    @cached_property
    def _plain_form(self) -> tuple[str, str, str, bool]:
        """What leads up to a reply, and what the reply has before and after its content."""
        try:
            reply = self.replies.last_in_short(self.replies.template.written([ASKED, ANSWERED]), None)
        except BadChat:
            return "", "", "", False
        opening, _, closing = reply.text.partition(ANSWER)
        return reply.context, opening, closing, reply.lacks_prompt
