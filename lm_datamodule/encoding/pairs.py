"""Preference pairs to examples: two documents a record, the chosen side and then the rejected."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from lm_datamodule.encoding.chats.encoder import ChatEncoder
from lm_datamodule.encoding.chats.messages import BadChat
from lm_datamodule.encoding.chats.pair_records import SIDES, TextPair, is_text, is_two_texts, sides_in, texts_in
from lm_datamodule.encoding.chats.records import ChatColumns, Record
from lm_datamodule.encoding.chats.renderer import Templates
from lm_datamodule.encoding.encoder import DocumentWriter, EncodedExamples
from lm_datamodule.encoding.keys import key_arrays, taken
from lm_datamodule.encoding.qa import QAEncoder, framed
from lm_datamodule.encoding.text_encoder import TextEncoder
from lm_datamodule.reading.columns import Columns, Table
from lm_datamodule.reading.inputs import InputPart
from lm_datamodule.reading.text import LineError

_PROMPT_WORDS = 3  # two replies may well start with fewer in common
_Rule = Literal["chat", "qa", "two texts"]


@dataclass(frozen=True)
class PairEncoder(TextEncoder):
    """Encodes each record by the rule of Chat, by that of QA where there is no template, or as two whole texts."""

    chat_columns: ChatColumns
    templates: Templates | None

    @property
    def options(self) -> dict[str, Any]:
        template = self.templates and self.templates.cache_key
        return self._options("pairs", records=vars(self.chat_columns), template=template)

    @property
    def fingerprint(self) -> dict[str, Any]:
        return {"tokenizer": self.tokenizer.behaviour, "chat_template": self.templates and self.templates.key}

    @property
    def columns(self) -> Columns:
        return dataclasses.replace(self.chat_columns.wanted, split_keys=self._split_keys)

    @property
    def _chats(self) -> ChatEncoder | None:
        if self.templates is None:
            return None
        return ChatEncoder(self.tokenizer, self.allowed, self.chat_columns, self.templates, sides_in)

    def _split_keys(self, table: Table) -> list[str | None]:
        def split_key(record: Record) -> str | None:
            if not all(side in record for side in SIDES):
                return None
            if chats is not None and not is_two_texts(record):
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
                self._encode_texts(table, chunk[origin], origin, out)

    def _runs(self, chunk: Sequence[InputPart]) -> Iterator[tuple[_Rule, tuple[int, Table]]]:
        """Tables whose records all follow one rule."""
        usual: _Rule = "chat" if self.templates else "qa"
        for origin, part in enumerate(chunk):
            for table in part.tables(self.columns):
                if not any(map(is_text, table.values[0])):  # the chosen sides
                    yield usual, (origin, table)
                    continue
                are_two_texts = list(map(is_two_texts, self.chat_columns.records(table)))
                for is_so, numbers in itertools.groupby(range(len(table.lines)), are_two_texts.__getitem__):
                    yield "two texts" if is_so else usual, (origin, table.take(list(numbers)))

    def _encode_texts(self, table: Table, part: InputPart, origin: int, out: DocumentWriter) -> None:
        pairs, kept = list[TextPair](), []
        for number, record in enumerate(self.chat_columns.records(table)):
            try:
                pairs.append(texts_in(record, self.chat_columns))
                kept.append(number)
            except BadChat as error:
                part.reject(LineError(table.lines[number], str(error)))
        if not pairs:
            return
        sides = [side for pair in pairs for side in pair[1:]]
        prompts = [os.path.commonprefix(pair[1:]) if pair.prompt is None else pair.prompt for pair in pairs]
        self.tokenizer.spellings(self.allowed).count_in([prompts, sides[::2], sides[1::2]], part.stats)
        if pairs[0].prompt is None:
            examples = self._two_texts(sides)
            part.stats.counts["unshared"] += sum(
                len(prompt.split(maxsplit=_PROMPT_WORDS)) < _PROMPT_WORDS for prompt in prompts
            )
        else:
            qa = QAEncoder(
                self.tokenizer, self.allowed, "prompt", "answer", template=None, sep_token=None, end_token=None
            )
            examples = qa.examples([[prompt for prompt in prompts for _ in range(2)]], sides)
            part.stats.counts["same sides"] += sum(pair.chosen == pair.rejected for pair in pairs)
        are_empty = np.array([not side for side in sides]).repeat(examples.span_counts)
        table, of_pair = table.take(kept), np.arange(len(pairs)).repeat(2)
        by_pair = key_arrays([list(map(_split_key, pairs))], [sides[::2], sides[1::2]], table)
        keys = taken(by_pair | {"rendered": by_pair["hashes"]}, of_pair)
        out.add_examples(examples, np.repeat(table.lines, 2), origin, keys, are_empty, [True, False] * len(pairs))

    def _two_texts(self, sides: list[str]) -> EncodedExamples:
        """Loss starts at the first token that differs. Two texts that are the same have none."""
        tokenizer = self.tokenizer
        ids, edges = tokenizer.encode_all(sides, allowed=self.allowed)
        tokens, edges = framed(tokenizer.bos, ids.astype(tokenizer.dtype), edges, [tokenizer.require_eos()])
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
    return os.path.commonprefix(pair[1:]).rpartition("\n")[0].strip() or pair.chosen
