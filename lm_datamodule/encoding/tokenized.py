"""Records of ids and masks to examples, with no tokenizer."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import orjson

from lm_datamodule.base.arrays import Array, Ints, edges_of, id_dtype
from lm_datamodule.base.errors import brief
from lm_datamodule.base.hashing import HASHED_CHARS, byte_hashes
from lm_datamodule.encoding.encoder import DocumentWriter, EncodedExamples
from lm_datamodule.encoding.keys import SHORT_IDS, SHORT_KEY, with_record_keys
from lm_datamodule.reading.columns import Columns, NullHarm, Table
from lm_datamodule.reading.inputs import InputPart
from lm_datamodule.reading.text import LineError

_NO_LOSS = -100
_MASKS = ("completion_mask", "assistant_masks", "loss_mask", "label_mask")
_OTHERS = ("labels", *_MASKS, "attention_mask", "position_ids", "seq_lengths", "seq_start_id")


class _Record(NamedTuple):
    """One record without its padding."""

    ids: Array
    has_loss: Array
    lengths: list[int]
    """The lengths of its examples. There are several in a record that is packed already."""


@dataclass(frozen=True)
class TokenizedEncoder:
    """Checks each record, and turns its mask into spans of targets."""

    column: str
    id_limit: int

    @property
    def options(self) -> dict[str, Any]:
        return {"kind": "tokenized", "tokenizer": None, "column": self.column, "id_limit": self.id_limit}

    @property
    def fingerprint(self) -> dict[str, Any]:
        return {"column": self.column}

    @property
    def columns(self) -> Columns:
        masks = NullHarm(["labels", *_MASKS], "all its tokens would have loss")
        return Columns([self.column], optional=_OTHERS, as_text=False, split_keys=self._split_keys, null_harm=masks)

    def _split_keys(self, table: Table) -> list[bytes | None]:
        return [self._split_key(values) for (*values,) in zip(*table.values)]

    def _split_key(self, values: list[Any]) -> bytes | None:
        """Return the key that `_keys` gives the first example of a record."""
        with contextlib.suppress(LineError):
            if values[0] is not None and (record := self._record(values, 0)).lengths:
                targets = 1 + np.flatnonzero(record.has_loss[1 : record.lengths[0]])
                stop = targets[0] if len(targets) and targets[0] > 1 else record.lengths[0]
                return record.ids[:stop].astype("<u4").tobytes()
        return None

    def encode(self, chunk: Sequence[InputPart], out: DocumentWriter) -> None:
        for origin, part in enumerate(chunk):
            for table in part.tables(self.columns):
                records, numbers = [], []
                for number, (line, *values) in enumerate(zip(table.lines, *table.values)):
                    try:
                        record = self._record(values, line)
                    except LineError as error:
                        part.reject(error)
                        continue
                    part.stats.counts["empty"] += not record.lengths
                    records.append(record)
                    numbers += [number] * len(record.lengths)
                if numbers:
                    self._write(records, table._replace(values=[]).take(numbers), origin, out)

    def _record(self, values: list[Any], line: int) -> _Record:
        given = {
            name: _numbers(value, name, line) for name, value in zip(self.columns.names, values) if value is not None
        }
        ids, lengths = given[self.column], given.pop("seq_lengths", None)
        if (starts := given.pop("seq_start_id", None)) is not None:  # NeMo's packed records, whose mask is shifted
            lengths = np.diff(starts, append=len(ids))
            given |= {"loss_mask": np.roll(given["loss_mask"], 1)} if "loss_mask" in given else {}
        for name, array in given.items():
            if len(array) != len(ids):
                problem = f'"{name}" has {len(array):,} values, and "{self.column}" has {len(ids):,}.'
                raise LineError(line, f"{problem} Give each token one.")
        if "attention_mask" in given:
            if given["attention_mask"].max(initial=0) > 1:
                raise LineError(line, '"attention_mask" is not all 0 and 1. Give packed examples as "seq_lengths".')
            given = {name: array[given["attention_mask"] != 0] for name, array in given.items()}
            ids = given[self.column]
        if len(ids) and (ids.min() < 0 or ids.max() >= self.id_limit):
            bad = ids[(ids < 0) | (ids >= self.id_limit)][0]
            problem = f"id {bad} is outside the vocabulary (0 to {self.id_limit - 1:,})."
            raise LineError(line, f"{problem} Check vocab_size and the tokenizer, or fix the row.")
        if lengths is not None and (lengths.sum() != len(ids) or (lengths < 0).any()):
            name = "seq_lengths" if starts is None else "seq_start_id"
            raise LineError(line, f'"{name}" do not add up to the {len(ids):,} tokens. Fix or remove the row.')
        if lengths is None and "position_ids" in given:
            lengths = np.diff(np.flatnonzero(given["position_ids"] == 0), prepend=0, append=len(ids))
        sizes = [len(ids)] if lengths is None else lengths.tolist()
        return _Record(ids, _has_loss(ids, given, line), [size for size in sizes if size])

    def _write(self, records: list[_Record], table: Table, origin: int, out: DocumentWriter) -> None:
        """`table` has a record for each example."""
        ids = np.concatenate([record.ids for record in records]).astype("<u4")
        edges = edges_of([length for record in records for length in record.lengths])
        has_loss = np.concatenate([record.has_loss for record in records])
        has_loss[edges[:-1]] = False  # nothing comes before an example's first token, so no span crosses an edge
        starts, stops = np.flatnonzero(np.diff(has_loss, prepend=False, append=False)).reshape(-1, 2).T
        owners = edges.searchsorted(starts, "right") - 1
        examples = EncodedExamples(
            ids.astype(id_dtype(self.id_limit)),
            edges,
            np.bincount(owners, minlength=len(table.lines)),
            starts - edges[owners],
            stops - edges[owners],
        )
        keys = with_record_keys(_keys(ids, examples), table)
        out.add_examples(examples, table.lines, origin, keys, are_empty=[False] * len(starts))


def _keys(ids: Array, examples: EncodedExamples) -> dict[str, Array]:
    """An example's split key is its prompt: the ids before its first target. With no such prompt, it is all its ids."""
    lengths, has_target = np.diff(examples.edges), examples.span_counts > 0
    key_lengths = lengths.copy()
    key_lengths[has_target] = examples.span_starts[edges_of(examples.span_counts)[:-1][has_target]]
    key_lengths = np.where(key_lengths > 1, key_lengths, lengths)

    def hashes(counts: Ints) -> Array:
        heads = (ids[start : start + count] for start, count in zip(examples.edges.tolist(), counts.tolist()))
        return np.fromiter(byte_hashes(heads), np.uint64)

    contents = hashes(lengths)
    return {
        "hashes": hashes(key_lengths),
        "key_flags": (key_lengths < SHORT_IDS) * np.uint8(SHORT_KEY),
        "contents": contents,
        "rendered": contents if lengths.max() <= HASHED_CHARS else hashes(np.minimum(lengths, HASHED_CHARS)),
    }


def _numbers(value: Any, name: str, line: int) -> Ints:
    try:
        array = np.asarray(orjson.loads(value or "[]") if isinstance(value, str) else value)
    except ValueError:
        array = np.array(None)
    is_whole = array.dtype.kind in "iub" or (
        array.dtype.kind == "f" and np.isfinite(array).all() and not (array % 1).any()
    )
    if array.ndim != 1 or not is_whole:
        raise LineError(line, f'"{name}" is {brief(value)}, and no list of whole numbers. Fix or remove the row.')
    return array.astype(np.int64, copy=False)


def _has_loss(ids: Ints, given: dict[str, Ints], line: int) -> Array:
    if "labels" not in given:
        has_loss = np.ones(len(ids), bool)
        for name in given.keys() & _MASKS:
            has_loss &= given[name] != 0
        return has_loss
    is_labelled: Array = given["labels"] != _NO_LOSS
    if (differing := np.flatnonzero(is_labelled & (given["labels"] != ids))).size:
        raise LineError(
            line,
            f"label {differing[0] + 1} is {given['labels'][differing[0]]}, and that token is {ids[differing[0]]}. "
            f"Each label must be its own token, not shifted, or {_NO_LOSS}.",
        )
    return is_labelled
