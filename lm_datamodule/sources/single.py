"""What every source but a Mix has in common: it is its own only member."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from lm_datamodule.options import Options
from lm_datamodule.order.mix_schedule import MixSchedule
from lm_datamodule.order.schedule import Change, EpochSchedule, Schedule
from lm_datamodule.order.shuffle import Shuffle
from lm_datamodule.rows.block import Rows
from lm_datamodule.sources.context import OpenContext
from lm_datamodule.sources.conventions import Conventions
from lm_datamodule.sources.opened import OpenSource, OpenSplit
from lm_datamodule.sources.source import PositionAt, Source


class SingleSource(Source):
    """Any source but a Mix. A backend adds its options, `vocabulary` and `open`."""

    is_mix = False
    has_default_tokenizer: ClassVar[bool] = False
    """It encodes text, with GPT-2's tokenizer unless another is named."""
    is_encoded_already: ClassVar[bool] = False
    has_split_keys: ClassVar[bool] = False
    """Its documents can be recognised in other sources. Without that, only whole files can."""
    has_prompts: ClassVar[bool] = False
    has_loss_masks: ClassVar[bool] = False
    """Its tokens alone do not say which of them have loss."""

    @abstractmethod
    def open(self, context: OpenContext) -> OpenSource:
        """Find the files, encode what the cache lacks, and cut the splits into rows."""

    def conventions(self, context: OpenContext) -> Conventions:
        """Those that a new run gives it."""
        return Conventions()

    def identity(self) -> dict[str, Any]:
        """What checkpoints know it by, beyond what `open` gives."""
        return {"backend": self.backend}

    def prompt_ids(self, question: Any, context: OpenContext) -> list[int]:
        """With `has_prompts`: the ids to generate an answer from."""
        raise NotImplementedError

    def prompts(self, opened: OpenSplit, context: OpenContext) -> Iterator[tuple[list[int], str]]:
        """With `has_prompts`: those ids for each example of a split, and its answer."""
        raise NotImplementedError

    def delimiter(self, context: OpenContext) -> dict[str, int | None]:
        """The option of Shards that would find the documents in its tokens, if one would."""
        return {}

    @property
    def members(self) -> Mapping[str, "SingleSource"]:
        return {self.backend: self}

    @property
    def is_padded(self) -> bool:
        return self.is_packed

    @property
    def is_packed(self) -> bool:
        return False

    @property
    def is_paired(self) -> bool:
        return False

    @property
    def names_in_batches(self) -> list[str]:
        return []

    def why_a_tokenizer_is_needed(self, options: Options) -> str | None:
        is_guess = self.has_default_tokenizer and options.batch_format == "hf"
        return 'batch_format="hf": it must be the model\'s own' if is_guess else None

    def with_members(self, members: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
        return members[self.backend]

    def stored_name(self, name: str) -> str:
        return ""

    def about(self, name: str, statement: str) -> str:
        return statement

    def members_with_weight(self, start: float, stop: float) -> list[str]:
        return [self.backend]

    def rows_per_epoch(self, sizes: Mapping[str, int]) -> int:
        return sizes[self.backend]

    def joined_rows(self, rows: Sequence[Rows | None]) -> Rows:
        (own,) = (found for found in rows if found is not None)
        return own

    def schedule(
        self,
        shuffles: Mapping[str, Shuffle],
        position_at: PositionAt,
        position: int,
        past: Sequence[Change],
        restarted: Sequence[str],
    ) -> Schedule:
        if self.is_streamed:
            return MixSchedule(shuffles, {0: {self.backend: 1}}, {}, past, position, restarted)
        return EpochSchedule(self.backend, shuffles[self.backend])
