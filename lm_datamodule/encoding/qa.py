"""Questions and answers to examples: documents with spans of targets."""

import string
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from lm_datamodule.ahead import read_ahead
from lm_datamodule.corpus.pieces import edges_of
from lm_datamodule.encoding.encoder import Documents, text_hashes
from lm_datamodule.encoding.tokenizer import Tokenizer
from lm_datamodule.errors import ConfigError, brief
from lm_datamodule.memory import Array
from lm_datamodule.order.permutation import Ints
from lm_datamodule.reading.columns import Columns
from lm_datamodule.reading.inputs import Part


def parse_template(template: str) -> tuple[list[str], list[str]]:
    """The literal texts, and the column names that stand between them."""
    literals, names = [""], []
    try:
        for literal, name, spec, conversion in string.Formatter().parse(template):
            literals[-1] += literal
            if name is not None:
                if not name or spec or conversion:
                    raise ValueError("a field is a column name and nothing more")
                names.append(name)
                literals.append("")
        if not names:
            raise ValueError("it names no column")
    except ValueError as error:
        raise ConfigError(
            f'template={brief(template)} cannot be used: {error}. Write it like "Q: {{question}} A:", '
            "and double any other braces."
        ) from None
    return literals, names


@dataclass(frozen=True)
class QAEncoder:
    tokenizer: Tokenizer
    question: str
    answer: str
    template: str | None
    sep_token: str | None
    end_token: str | None

    @property
    def options(self) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in ("question", "answer", "template", "sep_token", "end_token")}
        return {"kind": "qa", "tokenizer": self.tokenizer.digest, "eos_token": self.tokenizer.eos_token, **options}

    @cached_property
    def fields(self) -> list[str]:
        """The columns of the prompt, in the order they appear in it."""
        return [self.question] if self.template is None else parse_template(self.template)[1]

    @property
    def end_id(self) -> int:
        if self.end_token is None:
            return self.tokenizer.require_eos()
        return self.tokenizer.token_id(self.end_token, "end_token")

    def prompt(self, values: Sequence[str]) -> list[int]:
        ids, _ = self._encode_prompts([[value] for value in values])
        return [*self.tokenizer.bos, *ids.tolist(), *self.separator]

    def encode(self, job: Sequence[Part], out: Documents) -> None:
        columns = Columns([*self.fields, self.answer])
        read = ((origin, table) for origin, part in enumerate(job) for table in part.tables(columns))
        with read_ahead(read, lambda item: sum(sum(map(len, column)) for column in item[1].values)) as tables:
            bos, separator, end = self.tokenizer.bos, self.separator, [self.end_id]
            for origin, (lines, values) in tables:
                if not all(values[-1]):
                    filled = [i for i, row in enumerate(zip(*values)) if any(row)]
                    lines, values = [lines[i] for i in filled], [[column[i] for i in filled] for column in values]
                questions, answers = self._encode_prompts(values[:-1]), self.tokenizer.encode_all(values[-1])
                constants = [
                    (np.tile(ids, len(lines)), np.arange(len(lines) + 1) * len(ids)) for ids in (bos, separator, end)
                ]
                tokens, lengths = self._join([constants[0], questions, constants[1], answers, constants[2]])
                totals = lengths.sum(1)
                out.add(
                    tokens,
                    edges_of(totals)[:-1],
                    lines,
                    origin,
                    hashes=text_hashes(map("\0".join, zip(*values[:-1]))),
                    span_counts=np.ones(len(lines), np.int32),
                    span_starts=lengths[:, :3].sum(1, dtype=np.int32),
                    span_stops=totals.astype(np.int32),
                    span_ends=np.full(len(lines), end[0], tokens.dtype),
                )

    @property
    def separator(self) -> list[int]:
        if self.sep_token is not None:
            return [self.tokenizer.token_id(self.sep_token, "sep_token")] if self.sep_token else []
        if self.template is None and not self.tokenizer.newline:
            raise ConfigError(
                "The tokenizer drops newlines, so nothing would mark where an answer starts. Set sep_token."
            )
        return self.tokenizer.newline if self.template is None else []

    def _encode_prompts(self, columns: Sequence[list[str]]) -> tuple[Array, Ints]:
        if self.template is None:
            return self.tokenizer.encode_all(columns[0])
        literals = parse_template(self.template)[0]
        marked = [self.tokenizer.mark(literal) for literal in literals]
        form = "%s".join(literal.replace("%", "%%") for literal in marked)
        return self.tokenizer.encode_all([form % row for row in zip(*columns)], marked=marked != literals)

    def _join(self, sections: list[tuple[Array, Ints]]) -> tuple[Array, Ints]:
        """Each example's sections one after the other, and their lengths as [example, section]."""
        lengths = np.stack([np.diff(edges) for _, edges in sections], 1)
        kinds = np.tile(np.arange(len(sections), dtype=np.uint8), len(lengths)).repeat(lengths.ravel())
        tokens = np.empty(len(kinds), self.tokenizer.dtype)
        for kind, (ids, _) in enumerate(sections):
            tokens[kinds == kind] = ids.astype(tokens.dtype)
        return tokens, lengths
