"""The examples of a split by number, and the values that they carry."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from lm_datamodule.base.arrays import Ints, edges_of
from lm_datamodule.corpus.splits import Split
from lm_datamodule.encoding.encoded import Encoded
from lm_datamodule.reading.carried import merged_kinds, parsed
from lm_datamodule.sources.open_data import OpenData


class CarriedColumns:
    """Turns stored values into those of a batch. A column has one type in every split and every source."""

    def __init__(self, data: OpenData) -> None:
        self.names = data.source.carried_columns or []
        corpora = (opened.indexed_corpus for member in data.members.values() for opened in member.splits.values())
        self._kinds = merged_kinds(found.stats.carried_kinds for found in corpora if isinstance(found, Encoded))

    def of(self, stored: Sequence[Any]) -> dict[str, Any]:
        """`stored` has the bytes of each record."""
        records = json.loads(b"[" + b",".join(stored) + b"]") if self.names else []
        return {name: self._column(name, [record[at] for record in records]) for at, name in enumerate(self.names)}

    def _column(self, name: str, values: list[Any]) -> Any:
        if (kind := self._kinds[name]) is None:
            return values
        dtype, shape = kind
        return torch.from_numpy(np.array(list(map(parsed, values)), dtype).reshape(len(values), *shape))


class ExampleTable:
    """Examples are numbered in the order of their files, one source after the other. A dropped one keeps its number."""

    def __init__(self, data: OpenData, split: Split) -> None:
        self._columns = CarriedColumns(data)
        self._members: dict[int, tuple[Encoded, Ints, Ints]] = {}
        """By a source's place in the Mix: its corpus, each example's first document, and where that starts."""
        counts = [0] * len(data.members)
        for source, member in enumerate(data.members.values()):
            if (opened := member.splits.get(split)) is not None and isinstance(
                encoded := opened.indexed_corpus, Encoded
            ):
                index = encoded.index
                firsts = opened.example_starts(index)
                self._members[source], counts[source] = (encoded, firsts, index["starts"][firsts]), len(firsts)
        self._edges = edges_of(counts)

    def numbers(self, sources: Ints, starts: Ints) -> Ints:
        """Return the example that each document is of, from its source and its start in that source's corpus."""
        numbers = self._edges[sources]
        for source, (_, _, example_starts) in self._members.items():
            numbers[sources == source] += example_starts.searchsorted(starts[sources == source], "right") - 1
        return numbers

    def carried(self, numbers: Ints) -> dict[str, Any]:
        stored, sources = np.empty(len(numbers), object), self._edges.searchsorted(numbers, "right") - 1
        for source in np.unique(sources).tolist() if self._columns.names else ():
            encoded, firsts, _ = self._members[source]
            stored[sources == source] = np.array(
                encoded.carried(firsts[numbers[sources == source] - self._edges[source]]), object
            )
        return self._columns.of(stored.tolist())
