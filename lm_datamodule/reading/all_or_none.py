"""The check that the records of a file agree on having something, where a record without it would train wrongly."""

from lm_datamodule.base.errors import DataError
from lm_datamodule.reading.inputs import InputPart


class AllOrNone:
    """Watches the records of one part."""

    def __init__(self, part: InputPart, what: str, harm: str) -> None:
        self._part, self._what, self._harm = part, what, harm
        self._first_lines: dict[bool, int] = {}

    def see(self, line: int, has_it: bool) -> None:
        self._first_lines.setdefault(has_it, line)
        if len(self._first_lines) > 1:
            place = self._part.input.place(self._first_lines[False], self._part.start)
            raise DataError(
                f"{place}: this row has no {self._what}, though others have, so {self._harm}. Fill it in or drop such "
                "rows with a transform, or put them in a file of their own."
            )
