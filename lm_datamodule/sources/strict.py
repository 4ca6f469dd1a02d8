"""What Chat, Pairs and Tokenized share: their records come in many forms, so every field is read, refused or named."""

import dataclasses
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field

from lm_datamodule.encoding.encoded import Encoded
from lm_datamodule.reading.picker import RecordRules
from lm_datamodule.reading.selection import Selection
from lm_datamodule.reading.unread import folded
from lm_datamodule.rows.fitting import Overlong
from lm_datamodule.sources.examples import ExampleSource
from lm_datamodule.sources.opened import OpenSource


@dataclass(frozen=True, repr=False, kw_only=True)
class StrictSource(ExampleSource):
    """A source of examples to which the rule of `reading.unread` applies."""

    overlong: Overlong = "cut"
    ignore: Sequence[str] | None = field(default=None, hash=False)
    """Columns and keys that are not read, and may be dropped."""

    @property
    def _turned_off(self) -> list[str]:
        """The columns that an option of None leaves unread on purpose."""
        return []

    @property
    def _rules(self) -> RecordRules:
        rules = super()._rules
        used = [*(rules.filters.columns if rules.filters else ()), *filter(None, [self.split_by]), *rules.carry]
        names = [*(self.ignore or ()), *self._turned_off, *used, *(name.partition(".")[0] for name in used)]
        return dataclasses.replace(rules, ignored=tuple(sorted(set(map(folded, names)))))

    def _with_notes(self, opened: OpenSource, selection: Selection) -> OpenSource:
        corpora = (split.indexed_corpus for split in opened.splits.values())
        keys = {
            key: found for found in corpora if isinstance(found, Encoded) for key in found.stats.unread.get("key", ())
        }
        if keys:
            warnings.warn(
                f"{next(iter(keys.values())).contents[0][0]}: these keys inside the messages are not read, by us or by "
                f"the template. To drop them with no warning, set ignore={list(keys)}.",
                stacklevel=2,
            )
        return super()._with_notes(opened, selection)
