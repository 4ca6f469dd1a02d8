"""The interface of every source. All that differs between a single source and a Mix lies behind it."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from lm_datamodule.base.errors import ConfigError
from lm_datamodule.base.validation import Checked, plain
from lm_datamodule.options import Options
from lm_datamodule.order.schedule import Change, Schedule
from lm_datamodule.order.shuffle import Shuffle
from lm_datamodule.rows.block import Rows
from lm_datamodule.sources.context import OpenContext
from lm_datamodule.sources.vocabulary import Vocabulary

if TYPE_CHECKING:
    from lm_datamodule.sources.single import SingleSource

PositionAt = Callable[[int, bool], int]
"""The rows that a run will have consumed after so many tokens. See `Plan.position_at`."""


class Source(Checked, ABC):
    """What the data is: a frozen dataclass of options. Its members are the single sources that it consists of."""

    backend: str
    """What a mapping calls this kind of source."""
    is_mix: ClassVar[bool]

    def as_mapping(self) -> dict[str, Any]:
        """Its options, and what it takes to make the same class of them again."""
        kind = type(self)
        options = {field.name: plain(getattr(self, field.name)) for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
        is_ours = kind.__module__.startswith(f"{__package__}.")
        return options if is_ours else {"_target_": f"{kind.__module__}.{kind.__qualname__}", **options}

    def check_options(self, options: Options) -> None:
        """Refuse what is fine in the source and fine in the DataModule's options, but not in both."""
        if options.batch_format == "tuple" and self.keeps_documents_apart(options):
            raise ConfigError(
                'batch_format="tuple" cannot say where documents start, so they would see each other. '
                'Use "dict" or "hf", or turn off pack and isolate_documents.'
            )
        if options.batch_format == "tuple" and self.is_paired:
            raise ConfigError('batch_format="tuple" cannot say which targets are of which pair. Use "dict" or "hf".')
        if options.tokenizer is None and (reason := self.why_a_tokenizer_is_needed(options)):
            raise ConfigError(f"Set tokenizer. It is needed for {reason}.")
        for name, member in self.members.items():
            if member.is_streamed and options.test_fraction and getattr(member, "test_path", None) is None:
                problem = self.about(name, "test_fraction needs the size of the data, which a stream does not know")
                raise ConfigError(f"{problem}. Give it a test_path.")
        shapes = options.shapes
        for shape, stop in zip(shapes, [*(own.after_tokens for own in shapes[1:]), math.inf]):
            padded = [
                name for name in self.members_with_weight(shape.after_tokens, stop) if self.members[name].is_padded
            ]
            if shape.parts > 1 and padded:
                problem = self.about(padded[0], "rows are padded or packed, and cannot be divided")
                raise ConfigError(
                    f"The phase after {shape.after_tokens:,} tokens has seq_len={options.seq_len // shape.parts}, "
                    f"but {problem}. Leave seq_len out of that phase"
                    + (", or give the source the weight 0 while it lasts." if self.is_mix else ".")
                )

    def keeps_documents_apart(self, options: Options) -> bool:
        """Whether batches say where each document starts."""
        return options.isolate_documents or self.is_packed

    def trains_on(self, name: str) -> bool:
        """Whether training ever reads that member."""
        return name in self.members_with_weight(0, math.inf)

    def planned_weights(self, name: str) -> list[list[float]]:
        """A member's weights as the config gives them, each after the tokens from which it holds."""
        return []

    @property
    def is_streamed(self) -> bool:
        """Whether some member is encoded just ahead of training."""
        return False

    @property
    def is_endless(self) -> bool:
        """Whether its order goes on through the ends of epochs."""
        return self.is_mix or self.is_streamed

    @property
    def has_caps(self) -> bool:
        """Whether some member may only be passed over so often."""
        return False

    @property
    def lines_per_row(self) -> int:
        """The lines of a batch that one row fills."""
        return 2 if self.is_paired and not self.is_packed else 1

    @property
    @abstractmethod
    def members(self) -> Mapping[str, "SingleSource"]:
        """By the names that users see. A single source is its own only member, named after its backend."""

    @property
    @abstractmethod
    def is_padded(self) -> bool:
        """Whether rows can end in padding."""

    @property
    @abstractmethod
    def is_packed(self) -> bool:
        """Whether a row can hold several examples."""

    @property
    @abstractmethod
    def is_paired(self) -> bool:
        """Whether its examples are the two sides of preference pairs."""

    @property
    @abstractmethod
    def names_in_batches(self) -> list[str]:
        """What a batch's `source_ids` index. Empty if batches have none."""

    @abstractmethod
    def may_validate(self, val_fraction: float) -> bool:
        """False if it is certain, without opening anything, that there is no validation split."""

    @abstractmethod
    def why_a_tokenizer_is_needed(self, options: Options) -> str | None:
        """The reason why the default tokenizer will not do, if there is one."""

    @abstractmethod
    def vocabulary(self, context: OpenContext) -> Vocabulary: ...

    @abstractmethod
    def as_hparams(self) -> dict[str, Any]:
        """`as_mapping`, as a checkpoint may hold it: no credentials, and a marker in place of each object."""

    @abstractmethod
    def with_members(self, members: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
        """The mapping of a source like this one, in which other mappings stand for its members."""

    @abstractmethod
    def stored_name(self, name: str) -> str:
        """What checkpoints call a member. The key of its order is hashed from this too."""

    @abstractmethod
    def about(self, name: str, statement: str) -> str:
        """A statement about a member, with its name if it has one of its own."""

    @abstractmethod
    def members_with_weight(self, start: float, stop: float) -> list[str]:
        """Those that training reads at some point between these numbers of tokens."""

    @abstractmethod
    def rows_per_epoch(self, sizes: Mapping[str, int]) -> int: ...

    @abstractmethod
    def joined_rows(self, rows: Sequence[Rows | None]) -> Rows:
        """The members' rows of one split, numbered one member after the other. One that lacks the split is None."""

    @abstractmethod
    def schedule(
        self,
        shuffles: Mapping[str, Shuffle],
        position_at: PositionAt,
        position: int,
        past: Sequence[Change],
        restarted: Sequence[str],
    ) -> Schedule:
        """The order of a run that has consumed `position` rows.

        `past` has a Mix's earlier weights. Members in `restarted` begin again at their first row.
        """
