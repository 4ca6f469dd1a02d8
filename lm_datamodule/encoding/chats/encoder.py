"""Records of chats to examples: documents with a span of targets for each reply."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lm_datamodule.base.arrays import Array
from lm_datamodule.base.forked import forked_map
from lm_datamodule.encoding.chats.examples import Example
from lm_datamodule.encoding.chats.kept_history import repeated_shares
from lm_datamodule.encoding.chats.messages import BadChat, Message
from lm_datamodule.encoding.chats.records import ChatColumns, Conversation, Record
from lm_datamodule.encoding.chats.renderer import Renderer, Templates
from lm_datamodule.encoding.chats.spans import MarkedTexts, Unplaceable
from lm_datamodule.encoding.encoder import DocumentWriter, Prompt
from lm_datamodule.encoding.keys import key_arrays, taken
from lm_datamodule.encoding.text_encoder import TextEncoder
from lm_datamodule.reading.columns import Columns, Table
from lm_datamodule.reading.inputs import InputPart
from lm_datamodule.reading.read_stats import ReadStats
from lm_datamodule.reading.text import LineError
from lm_datamodule.reading.unread import Unread, problem_with

_UNKNOWN = "a message encodes to a special token (the unknown token?), so its replies cannot be found. Fix the row."


@dataclass
class Rendered:
    """The examples of a table, ready for the tokenizer."""

    texts: MarkedTexts = field(default_factory=MarkedTexts)
    lines: list[int] = field(default_factory=list)
    keys: dict[str, Array] = field(default_factory=dict)
    opens_record: list[bool] = field(default_factory=list)
    """Whether it is the first of its record's examples."""
    opens_example: list[bool] = field(default_factory=list)
    """Whether it is the first of its chat's, of which a pair has two."""
    are_empty: list[bool] = field(default_factory=list)
    """Whether each reply is empty."""
    repeated_shares: list[float] = field(default_factory=list)
    """About how much of each example `history="kept"` would save."""
    stats: ReadStats = field(default_factory=ReadStats)
    bad_records: list[tuple[int, str]] = field(default_factory=list)

    def add(
        self, example: Example, messages: Sequence[Message], line: int, opens_record: bool, opens_example: bool
    ) -> None:
        self.texts.add(example)
        self.lines.append(line)
        self.opens_record.append(opens_record)
        self.opens_example.append(opens_example)
        for span in example.spans:
            reply = messages[span.message]
            self.are_empty.append(not (reply.content or reply.calls or reply.reasoning))
            if span.lacks_prompt:
                self.stats.counts["cut prompts"] += 1


@dataclass(frozen=True)
class ChatEncoder(TextEncoder):
    """Encodes each record as one example, or as several where the template rewrites history."""

    chat_columns: ChatColumns
    templates: Templates
    chats_in: Callable[[Record, ChatColumns], tuple[str, list[Conversation]]]
    """Gives a record's `Conversation.rendered`, and its chats."""

    @property
    def options(self) -> dict[str, Any]:
        return self._options(
            "chat", records=vars(self.chat_columns), template=self.templates.cache_key, rule=self.chats_in.__name__
        )

    @property
    def fingerprint(self) -> dict[str, Any]:
        return {"tokenizer": self.tokenizer.behaviour, "chat_template": self.templates.key}

    @property
    def columns(self) -> Columns:
        return dataclasses.replace(self.chat_columns.wanted, split_keys=self._split_keys)

    def split_key(self, record: Record) -> str | None:
        with contextlib.suppress(BadChat):
            return next((chat.split_key for chat in self.chats_in(record, self.chat_columns)[1]), None)
        return None

    def _split_keys(self, table: Table) -> list[str | None]:
        return list(map(self.split_key, self.chat_columns.records(table)))

    def encode(self, chunk: Sequence[InputPart], out: DocumentWriter) -> None:
        tables = ((origin, table) for origin, part in enumerate(chunk) for table in part.tables(self.columns))
        self.encode_tables(chunk, tables, out)

    def encode_tables(
        self, chunk: Sequence[InputPart], tables: Iterable[tuple[int, Table]], out: DocumentWriter
    ) -> None:
        """Each table comes with its part's place in the chunk."""
        renderer = self.renderer()
        render = functools.partial(self._render, renderer, chunk[0].input.rules.ignored or ())
        with forked_map(lambda item: render(item[1]), tables) as results:
            for (origin, table), rendered in results:
                try:
                    tokens = rendered.texts.encode(renderer.tokenizer)
                except Unplaceable as error:
                    bad = {rendered.lines[number] for number in error.args[0]}
                    rendered = render(table.take([i for i, line in enumerate(table.lines) if line not in bad]))
                    rendered.bad_records += [(line, _UNKNOWN) for line in bad]
                    tokens = rendered.texts.encode(renderer.tokenizer)
                for line, problem in sorted(rendered.bad_records):
                    chunk[origin].reject(LineError(line, problem))
                rendered.stats.counts["repeated tokens"] = int(np.diff(tokens.edges) @ rendered.repeated_shares)
                chunk[origin].stats.add(rendered.stats)
                out.add_examples(
                    tokens, rendered.lines, origin, rendered.keys, rendered.are_empty, rendered.opens_record
                )

    def renderer(self) -> Renderer:
        return Renderer(self.tokenizer, self.templates, self.allowed)

    def prompts(self, tables: Iterable[Table]) -> Iterator[Prompt]:
        """Yield for each chat its last reply that has loss, and what a server would give the model before that."""
        renderer = self.renderer()
        for table in tables:
            texts, references, carried = [], [], []
            for record, values in zip(self.chat_columns.records(table), table.carried or itertools.repeat(None)):
                for chat in self.chats_in(record, self.chat_columns)[1]:
                    for reply in [n for n, message in enumerate(chat.messages) if n and message.has_loss][-1:]:
                        texts.append(renderer.prompt(chat._replace(messages=chat.messages[:reply])))
                        references.append(chat.messages[reply].as_reference)
                        carried.append(values)
            ids, edges = renderer.tokenizer.encode_all(texts, marked=True)
            yield from map(Prompt, (prompt.tolist() for prompt in np.split(ids, edges[1:-1])), references, carried)

    def _render(self, renderer: Renderer, ignored: Sequence[str], table: Table) -> Rendered:
        rendered, count = Rendered(), len(table.lines)
        keys, rests, earlier_keys, example_counts = [""] * count, [""] * count, [""] * count, [0] * count
        for number, (line, record) in enumerate(zip(table.lines, self.chat_columns.records(table))):
            before = len(rendered.lines)
            try:
                earlier_keys[number], chats = self.chats_in(record, self.chat_columns)
                for chat in chats:
                    refuse_unread(renderer.unread(chat), ignored, rendered.stats)
                self._render_record(chats, line, renderer, rendered)
            except BadChat as error:
                rendered.bad_records.append((line, str(error)))
            if examples := len(rendered.lines) - before:
                keys[number] = key = chats[0].split_key
                # For a question and its answer, the key and the rest are then the fields that QA has.
                rests[number] = "\0".join([chat.contents for chat in chats]).removeprefix(key + "\0")
                example_counts[number] = examples
        by_record = key_arrays([keys], [rests], table, earlier_keys)
        rendered.keys = taken(by_record, np.arange(count).repeat(example_counts))
        rendered.keys["opens_example"] = np.array(rendered.opens_example, bool)
        return rendered

    def _render_record(self, chats: list[Conversation], line: int, renderer: Renderer, rendered: Rendered) -> None:
        made = [(chat.messages, *renderer.examples(chat)) for chat in chats]  # all of them, before any is added
        first, counts, spelt = len(rendered.lines), rendered.stats.counts, None
        for messages, examples, spelt_in_chat in made:
            for number, example in enumerate(examples):
                rendered.add(example, messages, line, len(rendered.lines) == first, opens_example=number == 0)
            rendered.repeated_shares += repeated_shares(examples)
            spelt = spelt or spelt_in_chat
            if messages[0].has_loss:
                counts["opening replies"] += 1
        if spelt:
            rendered.stats.count_spelt(spelt)
        if len(chats) == 2 and chats[0].messages == chats[1].messages:
            counts["same sides"] += 1
        if not chats:
            counts["empty"] += 1


def refuse_unread(fields: Iterable[Unread], ignored: Sequence[str], stats: ReadStats) -> None:
    for unread in fields:
        if problem := problem_with(unread, ignored, stats):
            raise BadChat(problem)
