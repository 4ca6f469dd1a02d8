"""No document that is evaluated trains: a training document that some split holds out loses its targets."""

import dataclasses
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lm_datamodule.base.arrays import Ints
from lm_datamodule.base.errors import ConfigError, counted
from lm_datamodule.cache.entry import Arrays
from lm_datamodule.cache.store import Cache
from lm_datamodule.encoding.encoded import Encoded
from lm_datamodule.reading.inputs import Input
from lm_datamodule.reading.read_stats import Note
from lm_datamodule.reading.same_files import fingerprint, same_files
from lm_datamodule.rows.masked import MaskableRows, MaskedRows
from lm_datamodule.sources.held_out import HeldOut, Mark, is_among, marks_of, same_dataset_records, same_records
from lm_datamodule.sources.opened import OpenSplit
from lm_datamodule.sources.source import Source

MOST_MASKED = 0.1
"""The share of a source's training tokens that may be masked. With more, the config is likely to be wrong."""


class Masked(NamedTuple):
    """A training split with its masks, and what they cover."""

    split: OpenSplit
    documents: int = 0
    share: float = 0.0
    first: str = ""
    """The place of the first of those documents."""

    @property
    def note(self) -> Note:
        return Note(self.documents, "document", "masked in training, since evaluation has the same", [self.first])


@dataclass(frozen=True)
class Overlap:
    """The held-out splits that one source's training documents may overlap with."""

    source: Source
    member: str
    splits: Sequence[HeldOut]
    cache: Cache

    def masked(self, train: OpenSplit) -> Masked:
        """`train` is the source's training split, or one group of its stream."""
        encoded, member = train.indexed_corpus, self.source.members[self.member]
        assert isinstance(encoded, Encoded)
        if not (self.splits and train.tokens.size):
            return Masked(train)
        keeps = not member.is_streamed
        found = self.cache.derive("overlap", keeps and self._key(encoded), lambda: [self._ranges(encoded)], keeps)
        documents, starts, stops = found["documents"], found["starts"], found["stops"]
        if not len(training := np.flatnonzero(train.tokens.before(stops) > train.tokens.before(starts))):
            return Masked(train)
        documents, edges = np.unique(documents[training]), _merged(starts[training], stops[training])
        share = int(np.diff(train.tokens.before(edges))[::2].sum()) / train.tokens.size
        assert isinstance(train.rows, MaskableRows)
        edges = np.concatenate([[0], edges, [encoded.corpus.size]])
        rows = MaskedRows(train.rows, edges)
        return Masked(dataclasses.replace(train, rows=rows), len(documents), share, str(encoded.place(documents[0])))

    def too_much(self, train: OpenSplit) -> ConfigError:
        """The error for a training split that is largely masked. It names the held-out split that is most to blame."""
        each = ((dataclasses.replace(self, splits=[held]).masked(train), held) for held in self.splits)
        masked, held = max(each, key=lambda pair: pair[0].share)
        return self._error(held, held.encoded.contents[0][0], masked.first)

    def refuse_copies(self, streamed: Sequence[Input]) -> None:
        """Before a stream is read, raise if over a tenth of its bytes are files that are held out whole."""
        for held in self.splits:
            inputs = [part.input for part in held.encoded.parts]
            if held.opened.tokens.size < held.encoded.corpus.size or held.is_share or inputs[0].rules.filters:
                continue
            copies = [(input, inputs[at]) for input, at in zip(streamed, same_files(streamed, inputs)) if at >= 0]
            if sum(input.size for input, _ in copies) > MOST_MASKED * sum(input.size for input in streamed):
                raise self._error(held, copies[0][1].name, copies[0][0].name)

    def _error(self, held: HeldOut, file: str, place: str) -> ConfigError:
        trains = self.source.about(self.member, f"the same content trains as {place}")
        return ConfigError(
            f"Evaluation would see training data: {held.description.replace('{}', file)}, but {trains}. Over a tenth "
            "of that source is so, which is too much to mask. Leave it out of one, or set allow_overlap=True."
        )

    def _key(self, encoded: Encoded) -> list[object]:
        def described(indexed_corpus: Encoded) -> list[object]:
            return [indexed_corpus.key, [fingerprint(part.input) for part in indexed_corpus.parts]]

        splits = [[described(held.encoded), held.fingerprint, held.is_share_of(self.member)] for held in self.splits]
        return [described(encoded), splits]

    def _ranges(self, encoded: Encoded) -> Arrays:
        """The documents that overlap, and the range of the corpus to mask for each. One may be listed twice."""
        marks, wholes = marks_of(encoded, slice(None)), []
        found = []
        for held in self.splits:
            lengths, firsts, stops = held.ranges()
            wholes.append((held, held.documents[stops - firsts == lengths]))
            for at in np.flatnonzero(stops - firsts < lengths).tolist():
                documents = self._matching(encoded, marks, [(held, held.documents[at : at + 1])])
                starts, ends = encoded.extents(documents)
                slack = abs(ends - starts - lengths[at])  # by this much, the held-out tokens may lie elsewhere in it
                before, after = (np.maximum(0, kept - slack) for kept in (firsts[at], lengths[at] - stops[at]))
                found.append((documents, starts + before, ends - after))
        documents = self._matching(encoded, marks, wholes)
        found.append((documents, *encoded.extents(documents)))
        return dict(zip(("documents", "starts", "stops"), map(np.concatenate, zip(*found))))

    def _matching(self, encoded: Encoded, marks: dict[str, Mark], held_out: list[tuple[HeldOut, Ints]]) -> Ints:
        """The documents of `encoded` that overlap with these. `marks` are those of all its documents."""
        is_found, held_marks = np.zeros(encoded.documents, bool), [np.empty(0, np.uint64)]
        for held, documents in (pair for pair in held_out if len(pair[1])):
            kinds = marks_of(held.encoded, documents)
            if held.is_share_of(self.member):  # split_by or a transform has said which of its records belong together
                is_grouped = "split_by" in kinds or encoded.is_transformed
                kinds = {kind: kinds[kind] for kind in (["contents"] if is_grouped else ["contents", "key"])}
            else:
                is_found |= same_records(encoded, held.encoded, documents)
                is_found |= same_dataset_records(encoded, held.encoded, documents)
            held_marks += [hashes[counts] for hashes, counts in kinds.values()]
        ascending = np.sort(np.concatenate(held_marks))
        for hashes, counts in marks.values():
            is_found |= counts & is_among(hashes, ascending)
        return np.flatnonzero(is_found)


def warn_of_masks(statements: Sequence[str]) -> None:
    warnings.warn(
        f"Some training documents are also evaluated, so they are masked and have no loss: {'; '.join(statements)}.",
        stacklevel=2,
    )


def masks_in_words(masked: Masked) -> str:
    return f"{counted(masked.documents, 'document')} (first: {masked.first})"


def _merged(starts: Ints, stops: Ints) -> Ints:
    """The edges of these ranges in ascending order, where those that touch are one."""
    order = starts.argsort()
    starts, stops = starts[order], np.maximum.accumulate(stops[order])
    is_apart = starts[1:] > stops[:-1]
    return np.stack([starts[np.append(True, is_apart)], stops[np.append(is_apart, True)]], 1).ravel()
