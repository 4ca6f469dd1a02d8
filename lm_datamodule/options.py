"""The options of LMDataModule, and their defaults."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any, Literal

from lm_datamodule.base.errors import ConfigError, quoted_option
from lm_datamodule.base.validation import Checked, refuse_marker, storable
from lm_datamodule.corpus.splits import Split
from lm_datamodule.order.phases import ShapePhase, parse_phases, parse_skips
from lm_datamodule.order.plan import Shape

BatchFormat = Literal["dict", "tuple", "hf"]
LossUnit = Literal["target", "example"]
OnChange = Literal["error", "restart"]


@dataclass(frozen=True, kw_only=True)
class Options(Checked):
    """Every argument of LMDataModule but the source."""

    seq_len: int = 1024
    """Inputs in a row."""
    batch_size: int = 8
    """Rows per device."""
    max_tokens: float | None = None
    """The run is one epoch of so many tokens, on all ranks, rounded up to whole optimizer steps."""
    phases: Sequence[Mapping[str, Any]] | None = None
    """Planned changes of shape: each has `after_tokens`, and may have `seq_len` and `batch_size`."""
    skip: Sequence[Mapping[str, Any]] | None = None
    """Rows to pass over: each has `step` and `steps`."""
    tokenizer: Any = None
    """A tiktoken name, a Hub id, a path or a tokenizer object. None means "gpt2" for Text and QA."""
    eos_token: str | None = None
    """An end-of-text token to use in place of the tokenizer's own."""
    stride: int | None = None
    """The distance between training windows. None means `seq_len`."""
    eval_stride: int | None = None
    """The distance between evaluation's windows. The overlap is context only."""
    eval_tokens: int | None = None
    """Evaluate about this many targets of each source, in whole rows. None means all."""
    eval_seq_len: int | None = None
    """The length of evaluation's rows. None means `seq_len`."""
    eval_sets: Mapping[str, Any] | None = None
    """Sources that never train, by name. Each is evaluated whole, beside the run's own validation."""
    val_fraction: float = 0.01
    """Held out of each source that names no validation split."""
    test_fraction: float = 0.0
    """Held out of each source that names no test split."""
    allow_overlap: bool = False
    """Train on documents that are also evaluated. Otherwise they are masked."""
    shuffle: bool = True
    seed: int = 0
    num_workers: int = 0
    """Loader processes. The batches are the same for every value."""
    pin_memory: bool | None = None
    """None means: when training on CUDA."""
    batch_format: BatchFormat = "dict"
    loss_unit: LossUnit = "target"
    """What `loss_divisor` counts."""
    isolate_documents: bool = False
    """Say where documents start inside a window."""
    trim_padding: bool = False
    """Cut each batch to its longest row, rounded up to 8."""
    balance: bool = False
    """Deal each optimizer step's rows to ranks and batches so that the slowest rank finishes soonest."""
    on_change: OnChange = "error"
    """What to do when a checkpoint's data is not this data."""
    cache_dir: str | PathLike[str] | None = None
    """None means $LM_DATAMODULE_CACHE, or else the user's cache folder."""
    cache_limit: int | str | None = None
    """The most that streamed text, or copies of remote shards, may take: bytes, or text such as "50GB"."""

    def __post_init__(self) -> None:
        super().__post_init__()
        refuse_marker(self.tokenizer, "The tokenizer", "tokenizer")
        self._at_least(1, "seq_len", "batch_size", "max_tokens", "stride", "eval_stride", "eval_tokens", "eval_seq_len")
        self._at_least(0, "val_fraction", "test_fraction", "num_workers")
        if self.val_fraction + self.test_fraction >= 1:
            raise ConfigError(
                f"val_fraction={self.val_fraction} and test_fraction={self.test_fraction} leave nothing to train on. "
                "They are fractions: together they must be below 1."
            )
        if (self.eval_stride or 0) > (length := self.seq_len_of("val")):
            raise ConfigError(f"eval_stride={self.eval_stride} would skip targets. Make it {length} or less.")
        if self.cache_bytes is not None and self.cache_bytes < 1:
            raise ConfigError(f"cache_limit={self.cache_limit!r} leaves no room. Raise it, or leave it out.")
        _ = self.shapes, self.skips  # which checks them

    def as_hparams(self) -> dict[str, Any]:
        sets = self.eval_sets and {name: source.as_hparams() for name, source in self.eval_sets.items()}
        return {option: storable(value) for option, value in vars(self).items()} | {"eval_sets": sets}

    def seq_len_of(self, split: Split) -> int:
        return self.seq_len if split == "train" else self.eval_seq_len or self.seq_len

    def eval_batch_size(self, batch_size: int) -> int:
        """The rows of evaluation that hold as many tokens as a training batch of this size, and at least one."""
        return max(1, batch_size * self.seq_len // self.seq_len_of("val"))

    @property
    def shapes(self) -> list[Shape]:
        """One for each phase, and before those the module's own, unless a phase starts at 0."""
        shapes = {0: Shape(0, 1, None)}
        for number, phase in enumerate(parse_phases(ShapePhase, self.phases)):
            parts, rest = divmod(self.seq_len, phase.seq_len or self.seq_len)
            if rest:
                raise ConfigError(
                    f"phases[{number}].seq_len={phase.seq_len} must divide the module's seq_len={self.seq_len}, since "
                    "rows are cut at that length and handed out in parts. Set the module's to the longest you may want."
                )
            start = math.ceil(phase.after_tokens)
            shapes[start] = Shape(start, parts, phase.batch_size)
        return list(shapes.values())

    @property
    def skips(self) -> dict[int, int]:
        return parse_skips(self.skip)

    @property
    def cache_bytes(self) -> int | None:
        if not isinstance(self.cache_limit, str):
            return self.cache_limit
        found = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) *(?:([KMGT])(I?))?B?", self.cache_limit.strip().upper())
        if found is None:
            raise ConfigError(
                f'cache_limit={quoted_option(self.cache_limit)} is not a size. Write it like "50GB" or "512MiB".'
            )
        return int(float(found[1]) * (1024 if found[3] else 1000) ** " KMGT".index(found[2] or " "))
