"""Takes the parts of a reply that have no loss out of its span of targets."""

from collections.abc import Sequence
from dataclasses import replace

from lm_datamodule.encoding.chats.examples import Example, Span
from lm_datamodule.encoding.chats.messages import BadChat, Message
from lm_datamodule.encoding.chats.records import Conversation
from lm_datamodule.encoding.chats.replies import Replies

_ANCHOR = "zqstartqz"


def without_masked_parts(example: Example, chat: Conversation, given: Sequence[Message], replies: Replies) -> Example:
    """`given` are the messages of `chat` as they were read, before the guard changed any."""
    spans = []
    for span in example.spans:
        message = given[span.message]
        if not message.masked:
            spans.append(span)
            continue
        content = message.content or ""
        first, last = len(content) - len(content.lstrip()), len(content.rstrip())
        at = span.start + _content_offset(chat, span.message, replies) - first
        if not example.text.startswith(content[first:last], at + first):
            raise BadChat(
                "the chat template rewrites a reply that has parts with no loss, so those cannot be found. Join the "
                "parts with a transform, or give another chat_template."
            )
        # A template may trim the content, so a range is cut to what is certain to be there.
        edges = [at + min(max(edge, first), last) for masked in message.masked for edge in masked]
        starts, stops = [span.start, *edges[1::2]], [*edges[::2], span.stop]
        spans += [
            Span(span.message, start, stop, span.lacks_prompt)
            for start, stop in zip(starts, stops)
            if example.text[start:stop].strip()
        ]
    return Example(example.text, spans)


def _content_offset(chat: Conversation, number: int, replies: Replies) -> int:
    """Return where a reply's content starts in its text, which may have reasoning first."""
    *earlier, reply = chat.messages[: number + 1]
    content = reply.content or ""
    anchored = replace(reply, content=content.replace(content.lstrip(), _ANCHOR + content.lstrip(), 1))
    return replies.last(replies.template.written([*earlier, anchored]), chat.tools).text.find(_ANCHOR)
