"""Preference pairs to examples: two documents a record, the chosen side and then the rejected."""

import contextlib
import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from lm_datamodule.base.arrays import Array
from lm_datamodule.base.errors import ConfigError
from lm_datamodule.encoding.chats.encoder import ChatEncoder, refuse_unread
from lm_datamodule.encoding.chats.messages import BadChat
from lm_datamodule.encoding.chats.pair_records import PROMPTS, SIDES, TextPair, is_text, is_two_texts, texts_in
from lm_datamodule.encoding.chats.records import ChatColumns, Conversation, Record
from lm_datamodule.encoding.chats.renderer import Templates
from lm_datamodule.encoding.encoder import DocumentWriter, EncodedExamples
from lm_datamodule.encoding.keys import key_arrays, taken
from lm_datamodule.encoding.qa import QAEncoder, framed
from lm_datamodule.encoding.text_encoder import TextEncoder
from lm_datamodule.reading.columns import Columns, NullHarm, Table
from lm_datamodule.reading.inputs import InputPart
from lm_datamodule.reading.text import LineError

_PROMPT_WORDS = 3  # two replies may well start with fewer in common
_Rule = Literal["chat", "qa", "rendered", "two texts"]


@dataclass(frozen=True)
class PairEncoder(TextEncoder):
    """Encodes each record by the rule of Chat, by that of QA where there is no template, or as two whole texts."""

    chat_columns: ChatColumns
    templates: Templates | None
    sides_in: Callable[[Record, ChatColumns], tuple[str, list[Conversation]]]
    is_literal: bool
    """Nothing comes between a prompt and a side."""

    @property
    def options(self) -> dict[str, Any]:
        template = self.templates and self.templates.cache_key
        return self._options(
            "pairs",
            records=vars(self.chat_columns),
            template=template,
            rule=self.sides_in.__name__,
            is_literal=self.is_literal,
        )

    @property
    def fingerprint(self) -> dict[str, Any]:
        return {"tokenizer": self.tokenizer.behaviour, "chat_template": self.templates and self.templates.key}

    @property
    def columns(self) -> Columns:
        wanted, names = self.chat_columns.wanted, self.chat_columns.columns_for(PROMPTS)
        prompts = NullHarm(names, "the sides would train as bare text", only_if_text=wanted.required[0])
        return dataclasses.replace(wanted, split_keys=self._split_keys, null_harm=prompts)

    @property
    def _chats(self) -> ChatEncoder | None:
        if self.templates is None:
            return None
        return ChatEncoder(self.tokenizer, self.allowed, self.chat_columns, self.templates, self.sides_in)

    def _split_keys(self, table: Table) -> list[str | None]:
        def split_key(record: Record) -> str | None:
            if not all(side in record for side in SIDES):
                return None
            if chats is not None and self._rule(record) == "chat":
                return chats.split_key(record)
            with contextlib.suppress(BadChat):
                return _split_key(texts_in(record, self.chat_columns))
            return None

        chats = self._chats
        return list(map(split_key, self.chat_columns.records(table)))

    def encode(self, chunk: Sequence[InputPart], out: DocumentWriter) -> None:
        chats = self._chats
        for rule, run in itertools.groupby(self._runs(chunk), lambda item: item[0]):
            tables = (item[1] for item in run)
            if rule == "chat" and chats:
                chats.encode_tables(chunk, tables, out)
                continue
            for origin, table in tables:
                self._encode_texts(table, rule, chunk[origin], origin, out)

    @functools.cached_property
    def _turn_tokens(self) -> tuple[str, ...]:
        """The tokens of the template's turns that the data may spell."""
        chats = self._chats if self.allowed else None
        return tuple(chats.renderer().turn_tokens.intersection(self.allowed)) if chats else ()

    def _rule(self, record: Record) -> _Rule:
        if is_two_texts(record):
            return "two texts"
        prompt = record.get("prompt")
        if (
            self._turn_tokens
            and isinstance(prompt, str)
            and all(is_text(record[side]) for side in SIDES)
            and any(token in prompt for token in self._turn_tokens)
        ):
            return "rendered"
        return "chat" if self.templates else "qa"

    def _runs(self, chunk: Sequence[InputPart]) -> Iterator[tuple[_Rule, tuple[int, Table]]]:
        """Yield tables whose records all follow one rule."""
        for origin, part in enumerate(chunk):
            for table in part.tables(self.columns):
                rules: list[_Rule] = ["chat" if self.templates else "qa"] * len(table.lines)
                if any(map(is_text, table.values[0])):  # the chosen sides
                    rules = list(map(self._rule, self.chat_columns.records(table)))
                for rule, run in itertools.groupby(range(len(rules)), rules.__getitem__):
                    numbers = list(run)
                    yield rule, (origin, table if len(numbers) == len(rules) else table.take(numbers))

    def _encode_texts(self, table: Table, rule: _Rule, part: InputPart, origin: int, out: DocumentWriter) -> None:
        pairs, kept = list[TextPair](), []
        for number, record in enumerate(self.chat_columns.records(table)):
            try:
                pair = texts_in(record, self.chat_columns)
                refuse_unread(pair.unread, part.input.rules.ignored or (), part.stats)
            except BadChat as error:
                part.reject(LineError(table.lines[number], str(error)))
            else:
                pairs.append(pair)
                kept.append(number)
        if not pairs:
            return
        sides = [side for pair in pairs for side in (pair.chosen, pair.rejected)]
        prompts = [
            os.path.commonprefix([pair.chosen, pair.rejected]) if pair.prompt is None else pair.prompt for pair in pairs
        ]
        self.tokenizer.spellings(self.allowed).count_in([prompts, sides[::2], sides[1::2]], part.stats)
        qa = QAEncoder(self.tokenizer, self.allowed, "prompt", "answer", "{prompt}", None, None, self._turn_tokens)
        if rule == "two texts":
            examples = self._two_texts(sides, qa.are_ended(sides))
            part.stats.counts["unshared"] += sum(
                len(prompt.split(maxsplit=_PROMPT_WORDS)) < _PROMPT_WORDS for prompt in prompts
            )
        else:
            if rule == "qa" and not self.is_literal:
                prompts = list(map(self._with_separator, pairs))
            examples = qa.examples([[prompt for prompt in prompts for _ in SIDES]], sides)
            part.stats.counts["same sides"] += sum(pair.chosen == pair.rejected for pair in pairs)
        are_empty = np.array([not side for side in sides]).repeat(examples.span_counts)
        table, of_pair = table.take(kept), np.arange(len(pairs)).repeat(2)
        by_pair = key_arrays([list(map(_split_key, pairs))], [sides[::2], sides[1::2]], table)
        keys = taken(by_pair | {"rendered": by_pair["hashes"]}, of_pair)
        keys["opens_example"] = np.ones(len(sides), bool)
        out.add_examples(examples, np.repeat(table.lines, 2), origin, keys, are_empty, [True, False] * len(pairs))

    def _with_separator(self, pair: TextPair) -> str:
        """Return the prompt with a newline, unless whitespace already sets it apart from a side."""
        prompt = pair.prompt or ""
        if any(edge.isspace() for edge in (prompt[-1:], pair.chosen[:1], pair.rejected[:1])):
            return prompt
        if not self.tokenizer.newline:
            raise ConfigError(
                "The tokenizer drops newlines, so nothing would mark where a side starts. Set chat_template=False to "
                "join the texts as they stand."
            )
        return prompt + "\n"

    def _two_texts(self, sides: list[str], are_ended: Array) -> EncodedExamples:
        """Loss starts at the first token that differs. Two texts that are the same have none."""
        tokenizer = self.tokenizer
        ids, edges = tokenizer.encode_all(sides, allowed=self.allowed)
        tokens, edges = framed(tokenizer.bos, ids.astype(tokenizer.dtype), edges, [tokenizer.require_eos()], are_ended)
        lengths, firsts = np.diff(edges), []
        for start, middle, shorter in zip(edges[:-1:2], edges[1::2], np.minimum(lengths[::2], lengths[1::2])):
            differing = np.flatnonzero(tokens[start : start + shorter] != tokens[middle : middle + shorter])
            firsts.append(differing[0] if len(differing) else -1)
        starts = np.repeat(firsts, 2)
        return EncodedExamples(tokens, edges, (starts >= 0).astype(np.int64), starts[starts >= 0], lengths[starts >= 0])


def _split_key(pair: TextPair) -> str:
    if pair.prompt is not None:
        return pair.prompt
    # The line in which two texts part is likely the reply's. With no line before it, there is no prompt to go by.
    return os.path.commonprefix([pair.chosen, pair.rejected]).rpartition("\n")[0].strip() or pair.chosen
