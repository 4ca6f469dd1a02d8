"""Batches of prompts for `model.generate`, with the answers to judge it by."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from lm_datamodule.base.errors import ConfigError
from lm_datamodule.corpus.splits import Split
from lm_datamodule.loading.example_table import CarriedColumns
from lm_datamodule.loading.rank_topology import RankTopology
from lm_datamodule.sources.open_data import OpenData


class PromptLoader:
    """Each example of a split once over all ranks, in corpus order. No prompt is cut, whatever `seq_len` is."""

    def __init__(self, data: OpenData, split: Split, batch_size: int) -> None:
        self.batch_size, self._pad_id = batch_size, data.vocabulary.pad_id or 0
        self._names_sources = bool(data.source.names_in_batches)
        self._carried = CarriedColumns(data)
        self._examples = [
            (np.array(ids, np.int32), reference, carried, number)
            for number, (name, member) in enumerate(data.source.members.items())
            if member.has_prompts and split in data.members[name].splits
            for ids, reference, carried in member.prompts(data.members[name].splits[split], data.context_of(name))
        ]
        if not self._examples:
            raise ConfigError(f"prompt_dataloader() needs a QA or Chat source with examples in its {split} split.")

    @property
    def count(self) -> int:
        return len(self._examples)

    def ranges(self, rank_topology: RankTopology) -> list[tuple[int, int]]:
        """This rank's batches. The last examples are spread evenly, so that ranks have as many batches if they can."""
        rest = (self.count - 1) % (self.batch_size * rank_topology.ranks) + 1
        full = range(0, self.count - rest, self.batch_size)
        last = (self.count - rest * left // rank_topology.ranks for left in range(rank_topology.ranks, -1, -1))
        ranges = list(itertools.pairwise([*full, *last]))[rank_topology.rank :: rank_topology.ranks]
        return [(start, stop) for start, stop in ranges if start < stop]

    def batches(self, rank_topology: RankTopology) -> Iterator[dict[str, Any]]:
        for start, stop in self.ranges(rank_topology):
            prompts, references, carried, sources = zip(*self._examples[start:stop])
            lengths = np.array(list(map(len, prompts)))
            is_real = np.arange(lengths.max(), 0, -1) <= lengths[:, None]
            ids = np.full(is_real.shape, self._pad_id, np.int64)
            ids[is_real] = np.concatenate(prompts)
            batch = {"input_ids": torch.from_numpy(ids), "attention_mask": torch.from_numpy(is_real.astype(np.int64))}
            batch |= {"source_ids": torch.tensor(sources)} if self._names_sources else {}
            yield batch | {"references": list(references)} | self._carried.of(carried)
