"""What every source has. A single source is a mix of one member: itself."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

from lm_datamodule.base.errors import ConfigError
from lm_datamodule.base.validation import Checked, plain
from lm_datamodule.encoding.encoder import Prompt
from lm_datamodule.options import Options
from lm_datamodule.order.mix_schedule import MixSchedule
from lm_datamodule.order.schedule import Change, EpochSchedule, Schedule
from lm_datamodule.order.shuffle import Shuffle
from lm_datamodule.sources.context import OpenContext
from lm_datamodule.sources.conventions import Conventions
from lm_datamodule.sources.opened import OpenSource, OpenSplit
from lm_datamodule.sources.vocabulary import Vocabulary

PositionAt = Callable[[int, bool], int]
"""Gives the rows that a run will have consumed after so many tokens. See `Plan.position_at`."""


class Source(Checked):
    """What the data is: a frozen dataclass of options. A kind of source must define `open`, and nothing else."""

    backend: str
    """What a mapping calls this kind of source."""

    # A kind of source may make options of these.
    pack = False
    stream = False
    keep_end = False
    share_prefixes = False
    carry: Sequence[str] | None = None

    is_mix: ClassVar[bool] = False
    has_default_tokenizer: ClassVar[bool] = False
    """It encodes text, with GPT-2's tokenizer unless another is named."""
    is_encoded_already: ClassVar[bool] = False
    has_split_keys: ClassVar[bool] = False
    """Its documents can be recognised in other sources. Without that, only whole files can."""
    has_prompts: ClassVar[bool] = False
    takes_messages: ClassVar[bool] = False
    """Its records may be messages, which a chat template renders."""
    has_examples: ClassVar[bool] = False
    """Its documents are examples, in which only some tokens have loss."""
    sides: ClassVar[int] = 1
    """How many examples each record gives that are kept, dropped and counted as one."""
    has_next_token_loss: ClassVar[bool] = True
    """A language model's own loss over all its targets is right for it."""

    # What a kind of source defines

    def open(self, context: OpenContext) -> OpenSource:
        """Find the files, encode what the cache lacks, and cut the splits into rows."""
        raise NotImplementedError

    def vocabulary(self, context: OpenContext) -> Vocabulary:
        return context.tokenizer_vocabulary()

    def conventions(self, context: OpenContext) -> Conventions:
        """Return the conventions that a new run gives this source."""
        return context.conventions

    def fingerprint(self) -> dict[str, Any]:
        """Return what checkpoints know this source by, beyond what `open` gives."""
        return {"backend": self.backend}

    def prompt_ids(self, question: Any, context: OpenContext) -> list[int]:
        """With `has_prompts`: return the ids to generate an answer from."""
        raise NotImplementedError

    def prompts(self, opened: OpenSplit, context: OpenContext) -> Iterator[Prompt]:
        """With `has_prompts`: yield the prompt of each example of a split."""
        raise NotImplementedError

    def delimiter(self, context: OpenContext) -> dict[str, int | None]:
        """Return the option of Shards that would find the documents in this source's tokens, if one would."""
        return {}

    def may_validate(self, val_fraction: float) -> bool:
        """False if it is certain, without opening anything, that there is no validation split."""
        return True

    def why_a_tokenizer_is_needed(self, options: Options) -> str | None:
        """Return the reason why the default tokenizer will not do, if there is one."""
        is_guess = self.has_default_tokenizer and options.batch_format == "hf"
        return 'batch_format="hf": it must be the model\'s own' if is_guess else None

    def as_hparams(self) -> dict[str, Any]:
        """`as_mapping`, as a checkpoint may hold it: no credentials, and a marker in place of each object."""
        return self.as_mapping()

    # What follows from the members

    @property
    def is_packed(self) -> bool:
        """Whether a row can hold several documents, each of them whole."""
        return any(member.pack for member in self.members.values())

    @property
    def is_padded(self) -> bool:
        """Whether rows can end in padding."""
        return any(member.pack or member.has_examples for member in self.members.values())

    @property
    def has_trees(self) -> bool:
        """Whether the examples of a row can share positions."""
        return any(member.share_prefixes for member in self.members.values())

    @property
    def has_chats(self) -> bool:
        """Whether some member may render its records with a chat template."""
        return any(member.takes_messages for member in self.members.values())

    @property
    def group_size(self) -> int:
        """How many examples make one term of the loss. All members of a Mix agree on it."""
        return max(member.sides for member in self.members.values())

    @property
    def lines_per_row(self) -> int:
        """How many lines of a batch one row fills."""
        return 1 if self.is_packed else self.group_size

    @property
    def is_streamed(self) -> bool:
        """Whether some member is encoded just ahead of training."""
        return any(member.stream for member in self.members.values())

    @property
    def is_endless(self) -> bool:
        """Whether the order goes on through the ends of epochs."""
        return self.is_mix or self.is_streamed

    @property
    def names_in_batches(self) -> list[str]:
        """The names that a batch's `source_ids` index. A single source's batches have none."""
        return list(self.members) if self.is_mix else []

    def keeps_documents_apart(self, options: Options) -> bool:
        """Whether batches say where each document starts."""
        return options.isolate_documents or self.is_packed

    @property
    def carried_columns(self) -> list[str] | None:
        """The columns that travel to the batch, in the order in which they are stored. All members agree on them."""
        carry = next(iter(self.members.values())).carry
        return None if carry is None else sorted(set(carry))

    def numbers_examples(self, options: Options) -> bool:
        """Whether batches have `example_ids` and the keys that go with it."""
        return self.carried_columns is not None or options.loss_unit == "example"

    def counts_examples(self, options: Options) -> bool:
        """Whether the loss is a mean over examples or pairs, and not over targets."""
        return self.group_size > 1 or options.loss_unit == "example"

    def finds_examples(self, options: Options) -> bool:
        """Whether batches say, by either kind of keys, which targets are of which example."""
        return self.group_size > 1 or self.numbers_examples(options)

    def trains_on(self, name: str) -> bool:
        """Whether training ever reads that member."""
        return name in self.members_with_weight(0, math.inf)

    def stored_name(self, name: str) -> str:
        """Return what checkpoints call a member. The key of its order is hashed from this too."""
        return name if self.is_mix else ""

    def about(self, name: str, statement: str) -> str:
        """Return a statement about a member, with the member's name if it has one of its own."""
        return f'in source "{name}", {statement}' if self.is_mix else statement

    def as_mapping(self) -> dict[str, Any]:
        """Return the options, and what it takes to make the same class of them again."""
        kind: Any = type(self)
        options = {field.name: plain(getattr(self, field.name)) for field in dataclasses.fields(kind)}
        is_ours = kind.__module__.startswith(f"{__package__}.")
        return options if is_ours else {"_target_": f"{kind.__module__}.{kind.__qualname__}", **options}

    def check_options(self, options: Options) -> None:
        """Refuse what is fine in the source and fine in the DataModule's options, but not in both."""
        if options.batch_format != "dict" and self.has_trees:
            raise ConfigError(
                f'batch_format="{options.batch_format}" cannot say which positions share_prefixes has shared. Use '
                '"dict", and get the loss from target_losses(model, batch).'
            )
        if options.batch_format == "tuple" and self.keeps_documents_apart(options):
            raise ConfigError(
                'batch_format="tuple" cannot say where documents start, so they would see each other. '
                'Use "dict" or "hf", or turn off pack and isolate_documents.'
            )
        if options.batch_format == "tuple" and self.finds_examples(options):
            raise ConfigError(
                'batch_format="tuple" cannot say which targets are of which example or pair. Use "dict" or "hf".'
            )
        if options.tokenizer is None and (reason := self.why_a_tokenizer_is_needed(options)):
            raise ConfigError(f"Set tokenizer. It is needed for {reason}.")
        for name, member in self.members.items():
            if options.loss_unit == "example" and not member.has_examples:
                problem = self.about(name, f"{type(member).__name__} has no examples")
                raise ConfigError(f'loss_unit="example" cannot be counted: {problem}. Use "target", or another source.')
            if member.stream and options.test_fraction and getattr(member, "test_path", None) is None:
                problem = self.about(name, "test_fraction needs the size of the data, which a stream does not know")
                raise ConfigError(f"{problem}. Give it a test_path.")
        self._check_phases(options)
        self._check_balance(options)

    def has_uneven_rows(self, options: Options) -> bool:
        """Whether some rows can cost a model more than others."""
        return self.is_padded or self.keeps_documents_apart(options)

    def _check_balance(self, options: Options) -> None:
        if options.balance and not self.has_uneven_rows(options):
            raise ConfigError(
                "balance=True has nothing to even out, since plain windows all cost the same. Leave it out, or keep "
                "documents apart with isolate_documents or pack."
            )
        if options.balance and options.batch_format == "tuple":
            raise ConfigError(
                'balance=True would change the gradient of "tuple" batches, which have no loss_divisor. '
                'Use "dict" or "hf".'
            )

    def _check_phases(self, options: Options) -> None:
        shapes = options.shapes
        for shape, stop in zip(shapes, [*(later.after_tokens for later in shapes[1:]), math.inf]):
            names = self.members_with_weight(shape.after_tokens, stop)
            if shape.parts > 1 and (padded := [name for name in names if self.members[name].is_padded]):
                problem = self.about(padded[0], "rows are padded or packed, and cannot be divided")
                raise ConfigError(
                    f"The phase after {shape.after_tokens:,} tokens has seq_len={options.seq_len // shape.parts}, "
                    f"but {problem}. Leave seq_len out of that phase"
                    + (", or give the source the weight 0 while it lasts." if self.is_mix else ".")
                )

    # What a Mix defines

    @property
    def members(self) -> Mapping[str, "Source"]:
        """The single sources, by the names that users see. A single source is named after its backend."""
        return {self.backend: self}

    @property
    def has_caps(self) -> bool:
        """Whether some member may only be passed over so often."""
        return False

    def with_members(self, members: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
        """Return the mapping of a source like this one, in which other mappings stand for its members."""
        return members[self.backend]

    def members_with_weight(self, start: float, stop: float) -> list[str]:
        """Return the members that training reads at some point between these numbers of tokens."""
        return [self.backend]

    def planned_weights(self, name: str) -> list[list[float]]:
        """Return a member's weights as the config gives them, each after the tokens from which it holds."""
        return []

    def rows_per_epoch(self, sizes: Mapping[str, int]) -> int:
        return sum(sizes.values())

    def schedule(
        self,
        shuffles: Mapping[str, Shuffle],
        position_at: PositionAt,
        position: int,
        past: Sequence[Change],
        restarted: Sequence[str],
    ) -> Schedule:
        """Return the order of a run that has consumed `position` rows.

        `past` has a Mix's earlier weights. Members in `restarted` begin again at their first row.
        """
        if self.is_endless:
            return MixSchedule(shuffles, {0: {self.backend: 1}}, {}, past, position, restarted)
        return EpochSchedule(self.backend, shuffles[self.backend])
