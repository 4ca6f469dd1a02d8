"""A list of records as an input."""

import io
import pickle
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from lm_datamodule.base.errors import ConfigError, quoted_option
from lm_datamodule.reading.columns import Table
from lm_datamodule.reading.inputs import InputPart
from lm_datamodule.reading.json_records import Objects
from lm_datamodule.reading.picker import Picker, RecordRules

_BATCH_RECORDS = 1024


class _Pickler(pickle.Pickler):
    """Pickles a tensor as an array, whose bytes do not depend on where it lies in memory."""

    def reducer_override(self, value: Any) -> Any:
        is_tensor = type(value).__module__ == "torch" and hasattr(value, "detach")
        return (np.array, (value.tolist(),)) if is_tensor else NotImplemented


def pickled(value: Any) -> bytes:
    """Pickle without the memo, so that equal values give equal bytes whichever of their parts are one object."""
    pickler = _Pickler(buffer := io.BytesIO(), 5)
    pickler.fast = True
    pickler.dump(value)
    return buffer.getvalue()


class RecordList:
    """A copy of a user's records. Editing the list changes nothing here, and a transform cannot edit the list."""

    def __init__(self, records: Sequence[Any]) -> None:
        for record in (record for record in records if not isinstance(record, Mapping)):
            raise ConfigError(f"dataset holds {quoted_option(record)}. Give it dicts, or name files with path.")
        starts = range(0, len(records), _BATCH_RECORDS)
        try:
            self.batches = [pickled(list(map(dict, records[start : start + _BATCH_RECORDS]))) for start in starts]
        except (pickle.PicklingError, TypeError, ValueError, AttributeError, RecursionError) as error:
            raise ConfigError(f"dataset holds a value that cannot be copied ({error}). Take it out.") from None
        self.digest = xxhash.xxh3_128_hexdigest(b"".join(map(xxhash.xxh3_128_digest, self.batches)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RecordList) and self.digest == other.digest


@dataclass(frozen=True)
class ListInput:
    """A `RecordList` as an `Input`."""

    records: RecordList
    rules: RecordRules
    name: str = "dataset"

    @property
    def digest(self) -> str:
        return self.records.digest

    @property
    def size(self) -> int:
        return sum(map(len, self.records.batches))

    @property
    def reading(self) -> str:
        return f"list {self.rules.key}"

    @property
    def partition(self) -> dict[str, str | None]:
        return {}

    def parts(self) -> int:
        return 1

    def tables(self, picker: Picker, part: InputPart) -> Iterator[Table]:
        for number, batch in enumerate(self.records.batches):
            records, first = pickle.loads(batch), 1 + number * _BATCH_RECORDS
            lines = range(first, first + len(records))
            yield picker.table(Objects(records, ordinals=lines), lines, may_hold_surrogates=True)

    def place(self, line: int, start: int = 0) -> str:
        return f"{self.name}, row {line}"

    def check_unchanged(self) -> None:
        """The copy does not change."""
