"""Records that are already token ids."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from lm_datamodule.corpus.corpus import MAX_IDS
from lm_datamodule.encoding.tokenized import TokenizedEncoder
from lm_datamodule.reading.selection import Selection
from lm_datamodule.rows.fitting import Overlong
from lm_datamodule.sources.context import OpenContext
from lm_datamodule.sources.examples import ExampleSource
from lm_datamodule.sources.vocabulary import Vocabulary


@dataclass(frozen=True, repr=False, kw_only=True)
class Tokenized(ExampleSource):
    """Each record is an example. `labels`, `completion_mask` or `assistant_masks` say which of its ids have loss."""

    is_encoded_already = True

    backend: Literal["tokenized"] = "tokenized"
    column: str = "input_ids"
    vocab_size: int | None = None
    overlong: Overlong = "cut"
    ignore: Sequence[str] | None = field(default=None, hash=False)
    """Columns and keys that are not read, and may be dropped."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "vocab_size")

    def vocabulary(self, context: OpenContext) -> Vocabulary:
        known = context.vocabulary_of_ids(self.vocab_size)
        return dataclasses.replace(known, pad_id=known.pad_id or 0)

    @property
    def _ignored(self) -> list[str]:
        return list(self.ignore or ())

    @property
    def _corrections(self) -> dict[int, str]:
        return {2: "Tokenized has come to read label_mask and seq_start_id"}

    def _encoder(self, context: OpenContext) -> TokenizedEncoder:
        return TokenizedEncoder(self.column, self.vocabulary(context).size or context.vocabulary.size or MAX_IDS)

    def _without_effect(self, selection: Selection) -> dict[str, str]:
        return super()._without_effect(selection) | {"allowed_special": "the rows hold no text. Leave it out."}
