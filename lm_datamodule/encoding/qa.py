"""Questions and answers to examples: documents with spans of targets."""

import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from lm_datamodule.base.arrays import Array, Ints, edges_of
from lm_datamodule.base.errors import ConfigError
from lm_datamodule.base.prefetch import prefetch
from lm_datamodule.encoding.encoder import DocumentWriter, EncodedExamples, Prompt
from lm_datamodule.encoding.keys import key_arrays
from lm_datamodule.encoding.text_encoder import TextEncoder
from lm_datamodule.reading.columns import Columns, Table
from lm_datamodule.reading.inputs import InputPart
from lm_datamodule.reading.template import Template


@dataclass(frozen=True)
class QAEncoder(TextEncoder):
    """Encodes each record as one example, with a span of targets for its answer."""

    question: str
    answer: str
    template: str | None
    sep_token: str | None
    end_token: str | None
    other_endings: tuple[str, ...] = ()
    """Special tokens that also end an answer."""

    @property
    def options(self) -> dict[str, Any]:
        return self._options(
            "qa", **{name: getattr(self, name) for name in ("question", "answer", "template", "sep_token", "end_token")}
        )

    @property
    def fingerprint(self) -> dict[str, Any]:
        names = {"question": self.question, "answer": self.answer, "template": self.template}
        return names | {"tokenizer": self.tokenizer.behaviour, "sep_token": self.separator, "end_token": self.end_id}

    @cached_property
    def fields(self) -> list[str]:
        """The columns of the prompt, in the order they appear in it."""
        return [self.question] if self.template is None else Template.parse(self.template).fields

    @property
    def columns(self) -> Columns:
        return Columns([self.question, self.answer]) if self.template is None else Columns([self.answer], self.fields)

    @property
    def end_id(self) -> int:
        if self.end_token is None:
            return self.tokenizer.require_eos()
        return self.tokenizer.token_id(self.end_token, "end_token")

    @property
    def separator(self) -> list[int]:
        """The ids that `sep_token` names, or those of the newline that stands in for it."""
        if self.sep_token is not None:
            return [self.tokenizer.token_id(self.sep_token, "sep_token")] if self.sep_token else []
        if self.template is None and not self.tokenizer.newline:
            raise ConfigError(
                "The tokenizer drops newlines, so nothing would mark where an answer starts. Set sep_token."
            )
        return self.tokenizer.newline if self.template is None else []

    def prompts(self, tables: Iterable[Table]) -> Iterator[Prompt]:
        for table in tables:
            *fields, answers = table.values
            yield from map(Prompt, self.prompt_ids(fields), answers, table.carried or itertools.repeat(None))

    def prompt_ids(self, fields: Sequence[list[str]]) -> list[list[int]]:
        """For each record, the ids that have no loss before an answer that begins with a letter."""
        tokens, edges, _, loss_starts, *_ = self.examples(fields, ["A"] * len(fields[0]))
        return [tokens[start : start + length].tolist() for start, length in zip(edges, loss_starts)]

    def encode(self, chunk: Sequence[InputPart], out: DocumentWriter) -> None:
        with prefetch(self._read(chunk), lambda item: item[1].size) as tables:
            for origin, table, keys in tables:
                *fields, answers = table.values
                are_empty = list(map(operator.not_, answers))
                out.add_examples(self.examples(fields, answers), table.lines, origin, keys, are_empty)

    def _read(self, chunk: Sequence[InputPart]) -> Iterator[tuple[int, Table, dict[str, Array]]]:
        spellings = self.tokenizer.spellings(self.allowed)
        for origin, part in enumerate(chunk):
            for table in part.tables(self.columns):
                spellings.count_in(table.values, part.stats)
                if not all(table.values[-1]):
                    filled = [i for i, record in enumerate(zip(*table.values)) if any(record)]
                    part.stats.counts["empty"] += len(table.lines) - len(filled)
                    table = table.take(filled)
                part.stats.counts["empty questions"] += table.values[0].count("") if self.template is None else 0
                yield origin, table, _keys(table)

    def examples(self, fields: Sequence[list[str]], answers: list[str]) -> EncodedExamples:
        """`fields` has a list for each column of the prompt."""
        tokenizer, (prompts, marked) = self.tokenizer, self._prompt_texts(fields)
        encode = partial(tokenizer.encode_all, allowed=self.allowed)
        if self.sep_token:
            ids, edges = encode(prompts, marked=marked)
            answer_ids, answer_edges = encode(answers)
            loss_starts = np.diff(edges) + 1
            ids, edges = framed([], ids, edges, self.separator)
            ids = np.insert(answer_ids, answer_edges[:-1].repeat(loss_starts), ids)
            edges += answer_edges
        else:
            ids, edges = encode(list(map(operator.add, prompts, answers)), marked=marked)
            # A trailing space is the model's to write: most tokenizers join it to the word that follows.
            ends_in_newline = self.template is None and self.sep_token is None
            heads = prompts if ends_in_newline else [prompt.removesuffix(" ") for prompt in prompts]
            past = tokenizer.tokens_past(tokenizer.lengths_of(heads, marked, self.allowed), ids, edges[:-1])
            loss_starts = np.minimum(past, edges[1:]) - edges[:-1]
        is_ended = self.are_ended(answers)
        tokens, edges = framed(tokenizer.bos, ids.astype(tokenizer.dtype), edges, [self.end_id], is_ended)
        return EncodedExamples(
            tokens, edges, np.ones_like(loss_starts), loss_starts + len(tokenizer.bos), np.diff(edges)
        )

    def are_ended(self, answers: list[str]) -> Array:
        """Return whether each answer spells its own end token, and so gets no second."""
        endings = tuple(token for token in self.allowed if token == (self.end_token or self.tokenizer.eos_token))
        endings += self.other_endings
        return np.array(
            [answer.rstrip().endswith(endings) for answer in answers] if endings else [False] * len(answers), bool
        )

    def _prompt_texts(self, fields: Sequence[list[str]]) -> tuple[list[str], bool]:
        """Each record's text before its answer, and whether that has marks for the template's special tokens."""
        if self.template is None:
            ending = "\n" if self.sep_token is None and self.separator else ""
            return [question + ending for question in fields[0]], False
        template = Template.parse(self.template)
        marked = template.with_literals(self.tokenizer.mark)
        return marked.fill(fields), marked != template


def _keys(table: Table) -> dict[str, Array]:
    *fields, answers = table.values
    rendered = list(map("\0".join, zip(*fields))) if len(fields) > 1 else None
    return key_arrays(fields, [answers], table, rendered)


def framed(
    before: list[int], ids: Array, edges: Ints, after: list[int], is_ended: Array | None = None
) -> tuple[Array, Ints]:
    """Return the texts with these ids before and after each, and their new edges. An ended text gets none after."""
    places = np.stack([edges[:-1]] * len(before) + [edges[1:]] * len(after), 1)
    is_used = np.ones(places.shape, bool)
    if is_ended is not None:
        is_used[is_ended, len(before) :] = False
    added = np.broadcast_to(before + after, places.shape)[is_used]
    return np.insert(ids, places[is_used], added), edges + edges_of(is_used.sum(1))
