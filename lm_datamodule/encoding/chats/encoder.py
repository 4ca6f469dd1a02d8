"""Rows of chats to examples: documents with a span of targets for each reply."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lm_datamodule.base.hashing import text_hashes
from lm_datamodule.base.prefetch import prefetch
from lm_datamodule.encoding.chats import spans
from lm_datamodule.encoding.chats.messages import BadChat
from lm_datamodule.encoding.chats.renderer import Renderer, Templates
from lm_datamodule.encoding.chats.rows import ChatColumns, Conversation, chat_in
from lm_datamodule.encoding.encoder import DocumentWriter
from lm_datamodule.encoding.tokenizer import Allowed, Tokenizer
from lm_datamodule.reading.inputs import Part
from lm_datamodule.reading.tally import Tally
from lm_datamodule.reading.text import LineError


class _Rendered(NamedTuple):
    """One example that waits for the tokenizer."""

    example: spans.Located
    line: int
    hashed: str
    opens_row: bool
    are_empty: list[bool]
    """Of its replies."""


@dataclass(frozen=True)
class ChatEncoder:
    """Encodes each row as one example, or as several where the template rewrites history."""

    tokenizer: Tokenizer
    layout: ChatColumns
    templates: Templates
    trains_on_last: bool
    allowed: Allowed

    @property
    def id_limit(self) -> int:
        return self.tokenizer.size

    @property
    def options(self) -> dict[str, Any]:
        tokenizer = {"tokenizer": self.tokenizer.digest, "eos_token": self.tokenizer.eos_token, "allowed": self.allowed}
        rows = {"columns": self.layout.names, "reasoning": self.layout.keeps_reasoning, "last": self.trains_on_last}
        return {"kind": "chat", **tokenizer, **rows, "template": self.templates.key}

    def encode(self, job: Sequence[Part], out: DocumentWriter) -> None:
        renderer = Renderer(self.tokenizer, self.templates, self.allowed)
        with prefetch(
            self._read(job, renderer), lambda item: sum(2 * len(own.example.text) for own in item[1])
        ) as batches:
            for origin, batch in batches:
                try:
                    tokens = spans.encode([own.example for own in batch], renderer.tokenizer)
                except spans.Unplaceable as error:
                    for line in (bad := sorted({batch[number].line for number in error.args[0]})):
                        job[origin].reject(LineError(line, spans.UNKNOWN_TOKEN))
                    batch = [own for own in batch if own.line not in bad]
                    tokens = spans.encode([own.example for own in batch], renderer.tokenizer)
                ids = tokens.ids.astype(self.tokenizer.dtype)
                out.add(
                    ids,
                    tokens.edges[:-1],
                    [own.line for own in batch],
                    origin,
                    hashes=text_hashes(own.hashed for own in batch),
                    opens_row=np.array([own.opens_row for own in batch], bool),
                    span_counts=tokens.span_counts.astype(np.int32),
                    span_starts=tokens.span_starts.astype(np.int32),
                    span_stops=tokens.span_stops.astype(np.int32),
                    span_ends=ids[tokens.edges[:-1].repeat(tokens.span_counts) + tokens.span_stops - 1],
                    span_is_empty=np.array([is_empty for own in batch for is_empty in own.are_empty], bool),
                )

    def _read(self, job: Sequence[Part], renderer: Renderer) -> Iterator[tuple[int, list[_Rendered]]]:
        for origin, part in enumerate(job):
            for table in part.tables(self.layout.columns):
                batch: list[_Rendered] = []
                for line, row in zip(table.lines, self.layout.rows(table)):
                    try:
                        batch += self._render(chat_in(row, self.layout), line, renderer, part.tally)
                    except BadChat as error:
                        part.reject(LineError(line, str(error)))
                if batch:
                    yield origin, batch

    def _render(self, chat: Conversation, line: int, renderer: Renderer, tally: Tally) -> list[_Rendered]:
        messages, hashed = chat.messages, chat.hashed
        if not messages:
            tally.counts["empty"] += 1
            return []
        if self.trains_on_last:
            last = max((number for number, message in enumerate(messages) if message.role == "assistant"), default=0)
            chat = chat._replace(
                messages=[*(message._replace(weight=0) for message in messages[:last]), *messages[last:]]
            )
        rendered: list[_Rendered] = []
        if chat.messages[0].has_loss:
            tally.counts["opening replies"] += 1
        for example in renderer.examples(chat, tally):
            are_empty = []
            for span in example.spans:
                reply = messages[span.message]
                are_empty.append(not (reply.content or reply.calls or reply.reasoning))
                if span.lacks_prompt:
                    tally.counts["cut prompts"] += 1
                if reply.weight != 1:
                    tally.counts["weights"] += 1
            rendered.append(_Rendered(spans.located(example), line, hashed, not rendered, are_empty))
        return rendered
