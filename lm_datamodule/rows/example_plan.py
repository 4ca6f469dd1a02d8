"""A stored plan of which examples are in which row, and where their targets are.

An example of n tokens takes n - 1 columns: its last token is a target and never an input, unless it keeps its end.
"""

from typing import NamedTuple

from lm_datamodule.base.arrays import Ints, ragged
from lm_datamodule.cache.entry import Arrays
from lm_datamodule.rows.fitting import Flaws


class RowTotals(NamedTuple):
    """How much of each thing some rows hold. The plan stores running totals of these."""

    examples: Ints
    target_ranges: Ints
    inputs: Ints
    targets: Ints


class PlacedExamples(NamedTuple):
    """Examples in row order."""

    starts: Ints
    """Where each example starts in the corpus."""
    depths: Ints
    """How many of its first positions each takes from the example before it. Those are not laid out again."""
    widths: Ints
    columns: Ints
    """The first that each takes in its row."""
    end_columns: Ints
    """The column of each one's last target."""
    end_ids: Ints
    """The id of that target. In a truncated example it is the end token, and not the corpus's next."""
    opens_group: Ints
    """1 for the first of the documents that stay together, or for one that is by itself. Otherwise 0."""


class ExamplePlan:
    """A plan, over the arrays that the cache keeps. They are flattened from 2-D, so one read gets a row's values."""

    def __init__(self, arrays: Arrays) -> None:
        self.arrays = arrays

    @property
    def row_count(self) -> int:
        return len(self.arrays["rows"]) // len(RowTotals._fields) - 1

    @property
    def flaws(self) -> Flaws:
        return Flaws(*self.arrays["flaws"].tolist())

    @property
    def first_overlong(self) -> list[int]:
        """The document and the length of the first example that is too long. Empty if none is."""
        return self.arrays["first_overlong"].tolist()  # type: ignore[no-any-return]

    @property
    def widest_scattered(self) -> list[int]:
        """The first document and the width of the widest divided record. Empty if every group fits one row."""
        return self.arrays["widest_scattered"].tolist()  # type: ignore[no-any-return]

    def before(self, rows: Ints) -> RowTotals:
        return RowTotals(*self.arrays["rows"].reshape(-1, len(RowTotals._fields)).take(rows, 0).T)

    def extents(self, rows: Ints) -> tuple[RowTotals, RowTotals]:
        """What lies before each of these rows, and what lies within it."""
        table = self.arrays["rows"].reshape(-1, len(RowTotals._fields))
        before = table.take(rows, 0)
        return RowTotals(*before.T), RowTotals(*(table.take(rows + 1, 0) - before).T)

    def examples(self, firsts: Ints, counts: Ints) -> PlacedExamples:
        table = self.arrays["examples"].reshape(-1, len(PlacedExamples._fields))
        return PlacedExamples(*table.take(ragged(firsts, counts), 0).T)

    def target_ranges(self, firsts: Ints, counts: Ints) -> Ints:
        """[ranges, 2]: the first column of each range of targets, and the column after its last."""
        return self.arrays["target_ranges"].reshape(-1, 2).take(ragged(firsts, counts), 0)
