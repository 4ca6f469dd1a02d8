"""Makes one example of a chat that its template would divide, by keeping each reply as the model wrote it.

The first reply has its context under the rule. Each later one follows the reply before it, after what its own context
has between the two. So the targets are those of the rule.
"""

import bisect
from collections.abc import Sequence
from typing import Any

from lm_datamodule.encoding.chats.examples import Example, Span, replies_with_loss
from lm_datamodule.encoding.chats.messages import Message
from lm_datamodule.encoding.chats.replies import Replies, Reply
from lm_datamodule.encoding.tokenizer import MARK_START


def with_history_kept(messages: Sequence[Message], tools: list[Any] | None, replies: Replies) -> Example:
    written = replies.template.written(messages)
    whole = replies.finished(written, tools)
    numbers = replies_with_loss(messages)
    if not numbers:
        return Example(whole, [])
    earlier = dict(zip(numbers[1:], numbers))
    asked = next((number for number, message in enumerate(messages) if message.role == "user"), 0)
    opening = next((number for number in range(asked, len(messages)) if messages[number].role == "assistant"), asked)

    def added_by(number: int, is_abridged: bool) -> Reply:
        """Abridged, the chat skips from its opening to the earlier reply, so that the time is linear in its length."""
        before = written[: min(opening, earlier[number]) if is_abridged else earlier[number]]
        return replies.last_since(before, written[earlier[number] : number + 1], tools)

    # A template that counts turns or calls writes them otherwise in an abridged chat.
    checked = {*numbers[1:][-1:], *[number for number in numbers[1:] if messages[number].calls][-1:]}
    may_abridge = all(added_by(number, True) == added_by(number, False) for number in checked)

    spans: list[Span] = []
    texts, length = [], 0
    for number in numbers:
        reply = added_by(number, may_abridge) if spans else replies.last(written[: number + 1], tools)
        replies.refuse_cut_content(messages[number], reply)
        start = length + len(reply.context)
        length = start + len(reply.text)
        texts += [reply.context, reply.text]
        spans.append(Span(number, start, length, reply.lacks_prompt))
    text = "".join(texts)
    return Example(whole if whole.startswith(text) else text + reply.trailer, spans)


def repeated_shares(examples: Sequence[Example]) -> list[float]:
    """Estimate, with no rendering, the share of each of a chat's examples that keeping its history would save.

    That is all of each but the last, apart from the starts of its replies that the last one's history lacks.
    """
    if len(examples) == 1:
        return [0]
    *earlier, last = examples
    history = last.text[: last.spans[-1].start]

    def dropped(reply: str) -> int:
        body = reply[: max(0, reply.rfind(MARK_START))]  # history may have another stop token
        return bisect.bisect_left(range(len(body)), True, key=lambda start: body[start:] in history)

    return [1 - sum(dropped(text[s.start : s.stop]) for s in spans) / len(text) for text, spans in earlier] + [0]
