"""Rows of chats to examples: documents with a span of targets for each reply."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from lm_datamodule.base.forked import forked_map, spare_processes
from lm_datamodule.base.hashing import text_hash
from lm_datamodule.encoding.chats.examples import Example
from lm_datamodule.encoding.chats.messages import BadChat, Message
from lm_datamodule.encoding.chats.renderer import Renderer, Templates
from lm_datamodule.encoding.chats.rows import ChatColumns, Row, chat_in
from lm_datamodule.encoding.chats.spans import MarkedTexts, Unplaceable
from lm_datamodule.encoding.encoder import DocumentWriter
from lm_datamodule.encoding.tokenizer import Allowed, Tokenizer
from lm_datamodule.reading.columns import Table
from lm_datamodule.reading.inputs import Part
from lm_datamodule.reading.tally import Tally
from lm_datamodule.reading.text import LineError

WORTH_FORKING = 2 << 20
"""The bytes of a job from which its chats are rendered on all cores."""
_UNKNOWN = "a message encodes to a special token (the unknown token?), so its replies cannot be found. Fix the row."


@dataclass
class Rendered:
    """The examples of a table, ready for the tokenizer."""

    texts: MarkedTexts = field(default_factory=MarkedTexts)
    lines: list[int] = field(default_factory=list)
    hashes: list[int] = field(default_factory=list)
    opens_row: list[bool] = field(default_factory=list)
    """Whether it is the first of its row's examples."""
    are_empty: list[bool] = field(default_factory=list)
    """For each reply."""
    tally: Tally = field(default_factory=Tally)
    bad_rows: list[tuple[int, str]] = field(default_factory=list)

    def add(self, example: Example, messages: Sequence[Message], line: int, hash: int, opens_row: bool) -> None:
        self.texts.add(example)
        self.lines.append(line)
        self.hashes.append(hash)
        self.opens_row.append(opens_row)
        for span in example.spans:
            reply = messages[span.message]
            self.are_empty.append(not (reply.content or reply.calls or reply.reasoning))
            if span.lacks_prompt:
                self.tally.counts["cut prompts"] += 1
            if reply.weight != 1:
                self.tally.counts["weights"] += 1


@dataclass(frozen=True)
class ChatEncoder:
    """Encodes each row as one example, or as several where the template rewrites history."""

    tokenizer: Tokenizer
    layout: ChatColumns
    templates: Templates
    allowed: Allowed
    trains_on_last: bool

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
        render = functools.partial(self._render, renderer)
        tables = ((origin, table) for origin, part in enumerate(job) for table in part.tables(self.layout.columns))
        is_large = sum(part.input.size // part.count for part in job) >= WORTH_FORKING
        with forked_map(lambda item: render(item[1]), tables, spare_processes() if is_large else 0) as results:
            for (origin, table), rendered in results:
                try:
                    tokens = rendered.texts.encode(renderer.tokenizer)
                except Unplaceable as error:
                    bad = {rendered.lines[number] for number in error.args[0]}
                    rendered = render(table.take([i for i, line in enumerate(table.lines) if line not in bad]))
                    rendered.bad_rows += [(line, _UNKNOWN) for line in bad]
                    tokens = rendered.texts.encode(renderer.tokenizer)
                for line, problem in sorted(rendered.bad_rows):
                    job[origin].reject(LineError(line, problem))
                job[origin].tally.add(rendered.tally)
                out.add_examples(
                    tokens, rendered.lines, origin, rendered.hashes, rendered.are_empty, rendered.opens_row
                )

    def _render(self, renderer: Renderer, table: Table) -> Rendered:
        rendered = Rendered()
        for line, row in zip(table.lines, self.layout.rows(table)):
            try:
                self._render_row(row, line, renderer, rendered)
            except BadChat as error:
                rendered.bad_rows.append((line, str(error)))
        return rendered

    def _render_row(self, row: Row, line: int, renderer: Renderer, rendered: Rendered) -> None:
        chat = chat_in(row, self.layout)
        messages, hash = chat.messages, text_hash(chat.hashed)
        if not messages:
            rendered.tally.counts["empty"] += 1
            return
        if self.trains_on_last:
            last = max((number for number, message in enumerate(messages) if message.role == "assistant"), default=0)
            messages[:last] = [replace(message, weight=0) for message in messages[:last]]
        for number, example in enumerate(renderer.examples(chat, rendered.tally)):
            rendered.add(example, messages, line, hash, opens_row=not number)
        if messages[0].has_loss:
            rendered.tally.counts["opening replies"] += 1
