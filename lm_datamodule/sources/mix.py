"""Several sources in one stream."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from lm_datamodule.base.errors import ConfigError, brief, suggest
from lm_datamodule.base.validation import Checked, check_names
from lm_datamodule.options import Options
from lm_datamodule.order.batching import Cursor
from lm_datamodule.order.mix_schedule import MixSchedule
from lm_datamodule.order.mixture import whole_weights
from lm_datamodule.order.schedule import Change, Schedule
from lm_datamodule.order.shuffle import Shuffle
from lm_datamodule.rows.block import Rows
from lm_datamodule.rows.mixed import Mixed
from lm_datamodule.sources.backends import source_from
from lm_datamodule.sources.context import OpenContext
from lm_datamodule.sources.source import SingleSource, Source
from lm_datamodule.sources.vocabulary import Vocabulary


@dataclass(frozen=True)
class Phase(Checked):
    """A planned change of a Mix's weights."""

    after_tokens: float
    """Rows so far times `seq_len`, padding included."""
    weights: Mapping[str, float]


@dataclass(frozen=True)
class Mix(Source):
    """One endless stream from sources that share a vocabulary."""

    is_mix = True

    sources: Mapping[str, Any] = field(default_factory=dict)
    """Sources, or mappings that describe them, by name. Checkpoints know a source by its name."""
    _: KW_ONLY
    backend: Literal["mix"] = "mix"
    weights: Mapping[str, float] | None = None
    """Shares of rows. None means by size."""
    phases: Sequence[Mapping[str, Any]] | None = None
    """Planned changes: each has `after_tokens` and `weights`."""
    epoch_rows: int | None = None
    """None means the sources' rows added up."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "epoch_rows")
        if not self.sources or "" in self.sources:
            raise ConfigError("Mix needs sources, each with a name: Mix({'web': Text('web/'), 'qa': QA('qa.jsonl')}).")
        members = {}
        for name, source in self.sources.items():
            try:
                members[name] = source_from(source)
            except ConfigError as error:
                raise ConfigError(f'Mix source "{name}": {error}') from None
            if isinstance(members[name], Mix):
                raise ConfigError(f'Mix source "{name}" is a Mix. List its sources in the outer one.')
        object.__setattr__(self, "sources", members)
        if self.is_paired and len({(member.is_paired, member.is_packed) for member in self.members.values()}) > 1:
            raise ConfigError(
                "Pairs mix only with other Pairs, and all need the same value of pack. Change the others."
            )
        if self.weights is not None:
            self._check_weights(self.weights, "weights")
        start = -1.0
        for number, phase in enumerate(self._phases()):
            self._check_weights(phase.weights, f"phases[{number}].weights")
            if phase.after_tokens <= start or phase.after_tokens < 0:
                raise ConfigError(
                    f"phases[{number}].after_tokens={phase.after_tokens} must be above the one before it."
                )
            start = phase.after_tokens

    @property
    def members(self) -> Mapping[str, SingleSource]:
        return self.sources

    @property
    def is_padded(self) -> bool:
        return any(member.is_padded for member in self.members.values())

    @property
    def is_packed(self) -> bool:
        return any(member.is_packed for member in self.members.values())

    @property
    def is_paired(self) -> bool:
        return any(member.is_paired for member in self.members.values())

    @property
    def names_in_batches(self) -> list[str]:
        return list(self.members)

    def may_validate(self, val_fraction: float) -> bool:
        return any(member.may_validate(val_fraction) for member in self.members.values())

    def why_a_tokenizer_is_needed(self, options: Options) -> str | None:
        members = self.members.values()
        reasons = [member.why_a_tokenizer_is_needed(options) for member in members]
        if any(member.is_encoded_already for member in members) and any(m.has_default_tokenizer for m in members):
            reasons.append("a Mix of token ids and text: it must be the one that wrote the ids")
        return next(filter(None, reasons), None)

    def vocabulary(self, context: OpenContext) -> Vocabulary:
        known: dict[str, Vocabulary] = {name: source.vocabulary(context) for name, source in self.sources.items()}
        first = max(known, key=lambda name: (known[name].id_hash is not None, known[name].size is not None))
        for name, other in known.items():
            if not known[first].agrees_with(other.size, other.id_hash):
                raise ConfigError(
                    f'Mix sources "{first}" ({known[first].size} ids) and "{name}" ({other.size} ids) have different '
                    "vocabularies, so one id would mean two things. Give them one tokenizer, or the same characters."
                )
        size = max(other.size or 0 for other in known.values()) or None
        return dataclasses.replace(known[first], size=size)

    def as_hparams(self) -> dict[str, Any]:
        return self.as_mapping() | {"sources": {name: member.as_hparams() for name, member in self.members.items()}}

    def with_members(self, members: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(Mix)} | {"sources": dict(members)}

    def stored_name(self, name: str) -> str:
        return name

    def about(self, name: str, statement: str) -> str:
        return f'in source "{name}", {statement}'

    def trains_on(self, name: str) -> bool:
        return self.weights is None or any([self.weights[name], *(phase.weights[name] for phase in self._phases())])

    def rows_per_epoch(self, sizes: Mapping[str, int]) -> int:
        return self.epoch_rows or sum(sizes.values())

    def joined_rows(self, rows: Sequence[Rows | None]) -> Rows:
        return Mixed(rows)

    def schedule(
        self,
        shuffles: Mapping[str, Shuffle],
        seq_len: int,
        cursor: Cursor,
        past: Sequence[Change],
        restarted: Sequence[str],
    ) -> Schedule:
        plan = {0: self.weights or {name: shuffle.size for name, shuffle in shuffles.items()}}
        for phase in self._phases():
            rows_to_go = int(-((cursor.tokens - phase.after_tokens) // seq_len))
            plan[max(0, cursor.consumed + rows_to_go)] = phase.weights
        whole = {position: whole_weights(weights) for position, weights in plan.items()}
        return MixSchedule(shuffles, whole, past, cursor.consumed, restarted)

    def _phases(self) -> list[Phase]:
        for phase in self.phases or ():
            check_names(phase, ("after_tokens", "weights"), "A phase")
            if len(phase) < 2:
                raise ConfigError(f"Each phase needs after_tokens and weights, and {brief(phase)} lacks one.")
        return [Phase(**phase) for phase in self.phases or ()]

    def _check_weights(self, weights: Mapping[str, float], option: str) -> None:
        for name in weights.keys() - self.sources.keys():
            raise ConfigError(f'{option} names "{name}", which is not a source. {suggest(name, self.sources)}')
        for name in self.sources.keys() - weights.keys():
            raise ConfigError(f'{option} gives no weight for "{name}". Add one; it may be 0.')
        if min(weights.values()) < 0 or not max(weights.values()):
            raise ConfigError(f"{option} must be 0 or more, and not all 0: {brief(weights)}.")
