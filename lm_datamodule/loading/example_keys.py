"""The examples in the batches of a block. One that has no target, as filler has none, does not count."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from lm_datamodule.base.arrays import Array, Ints, edges_of
from lm_datamodule.loading.example_table import ExampleTable
from lm_datamodule.rows.block import IGNORE, Block
from lm_datamodule.rows.examples import DOCUMENT_STARTS


@dataclass(frozen=True)
class BlockExamples:
    """The examples of a block, in the order of its rows."""

    table: ExampleTable
    ids: Array
    """[lines, T]: at each target, which of its batch's examples it belongs to. Elsewhere -1."""
    batch_edges: Ints
    """Where each batch starts among the examples, and where the last one stops."""
    numbers: Ints
    last_lines: Ints
    last_columns: Ints
    """Where each one's last input is."""

    @property
    def counts(self) -> Ints:
        return np.diff(self.batch_edges)

    def keys_of(self, batch: int, lines: Ints, width: int, sides: int) -> dict[str, Any]:
        """`lines` says where in its batch each line of the block has come to stand."""
        span = slice(*self.batch_edges[batch : batch + 2])
        numbers = self.numbers[span]
        return {
            "num_examples": len(numbers),
            "example_numbers": torch.tensor(numbers),
            "last_positions": torch.from_numpy(lines[self.last_lines[span]] * width + self.last_columns[span]),
            **self.table.carried(numbers[::sides]),
        }


def find_examples(block: Block, lines_per_batch: int, table: ExampleTable) -> BlockExamples:
    document_starts = block.named.pop(DOCUMENT_STARTS)
    line_count, width = document_starts.shape
    is_target = block.writable_targets() != IGNORE

    # A run is one document of a line, or the line's padding.
    run_starts = np.flatnonzero(np.diff(document_starts, axis=1, prepend=-2))
    run_lengths = np.diff(run_starts, append=document_starts.size)
    counted = np.flatnonzero(np.logical_or.reduceat(is_target.ravel(), run_starts))
    lines, sources = run_starts[counted] // width, block.named.get("source_ids", np.zeros(line_count, np.int64))
    numbers = table.numbers(sources[lines], document_starts.ravel()[run_starts[counted]])

    # The documents of a divided chat follow each other in one line, and have one number.
    opens = (np.diff(lines, prepend=-1) != 0) | (np.diff(numbers, prepend=-1) != 0)
    batches = lines // lines_per_batch
    batch_edges = edges_of(np.bincount(batches[opens], minlength=line_count // lines_per_batch))
    run_ids = np.full(len(run_starts), -1, np.int32)
    run_ids[counted] = opens.cumsum() - 1 - batch_edges[batches]
    ids = np.where(is_target, run_ids.repeat(run_lengths).reshape(line_count, width), -1)

    last_runs = counted[np.roll(opens, -1)]
    last_lines, last_columns = np.divmod(run_starts[last_runs] + run_lengths[last_runs] - 1, width)
    return BlockExamples(table, ids, batch_edges, numbers[opens], last_lines, last_columns)
