"""Several sources in one stream."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from fractions import Fraction
from functools import cached_property
from typing import Annotated, Any, Literal

from lm_datamodule.base.errors import ConfigError, brief, suggest
from lm_datamodule.base.frozen import frozen
from lm_datamodule.base.validation import plain
from lm_datamodule.options import Options
from lm_datamodule.order.mix_schedule import MixSchedule
from lm_datamodule.order.phases import WeightPhase, parse_phases
from lm_datamodule.order.schedule import Change, Schedule
from lm_datamodule.order.shuffle import Shuffle
from lm_datamodule.sources.backends import source_from
from lm_datamodule.sources.context import OpenContext
from lm_datamodule.sources.source import PositionAt, Source
from lm_datamodule.sources.vocabulary import Vocabulary


@dataclass(frozen=True)
class Mix(Source):
    """One endless stream from sources that share a vocabulary."""

    is_mix = True

    sources: Mapping[str, Any] = field(default_factory=dict)
    """Sources, or mappings that describe them, by name."""
    _: KW_ONLY
    backend: Literal["mix"] = "mix"
    weights: Mapping[str, float] | None = None
    """Shares of rows. None means by size."""
    temperature: float | None = None
    """In place of `weights`: each is in proportion to the source's rows to the power 1 / temperature."""
    max_passes: Annotated[Any, float | Mapping[str, float] | None] = None
    """For all sources, or by name. A source that reaches it leaves, and the others share its weight."""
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
        object.__setattr__(self, "sources", frozen(members))
        if len({(member.group_size, member.lines_per_row) for member in self.members.values()}) > 1:
            raise ConfigError(
                "Pairs mix only with other Pairs, and all need the same value of pack. Change the others."
            )
        carried = {name: member.carried_columns for name, member in self.members.items()}
        if any(columns != self.carried_columns for columns in carried.values()):
            raise ConfigError(f"All sources of a Mix must carry the same columns, and these carry {brief(carried)}.")
        if self.weights is not None:
            self._check_weights(self.weights, "weights")
            if self.temperature is not None:
                raise ConfigError("Mix takes weights or temperature, not both. A temperature sets the weights by size.")
        if self.temperature is not None and self.temperature <= 0:
            raise ConfigError(f"temperature={self.temperature} must be above 0. With 1, weights go by size.")
        for number, phase in enumerate(self._phases):
            self._check_weights(phase.weights, f"phases[{number}].weights")
        self._check_names(self._max_passes, "max_passes")
        if any(passes <= 0 for passes in self._max_passes.values()):
            raise ConfigError(f"max_passes={self.max_passes} must be above 0. To leave a source out, give it weight 0.")
        for name in (name for name, member in self.members.items() if member.is_streamed):
            problem = f'Mix source "{name}" is a stream, whose size is not known'
            if self.weights is None:
                raise ConfigError(f"{problem}, so weights cannot go by size or temperature. Give the Mix weights.")
            if name in self._max_passes:
                raise ConfigError(f"{problem}, so max_passes cannot apply to it. Name only the other sources there.")

    @property
    def members(self) -> Mapping[str, Source]:
        return self.sources

    @property
    def has_caps(self) -> bool:
        return bool(self._max_passes)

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
        options = {field.name: plain(getattr(self, field.name)) for field in dataclasses.fields(Mix)}
        return options | {"sources": dict(members)}

    def members_with_weight(self, start: float, stop: float) -> list[str]:
        plan = {0.0: self.weights or dict.fromkeys(self.members, 1)}
        plan |= {phase.after_tokens: phase.weights for phase in self._phases}
        first = max(tokens for tokens in plan if tokens <= start)
        during = [weights for tokens, weights in plan.items() if first <= tokens < stop]
        return [name for name in self.members if any(weights[name] for weights in during)]

    def planned_weights(self, name: str) -> list[list[float]]:
        first = [] if self.weights is None else [[0, self.weights[name]]]
        return [*first, *([phase.after_tokens, phase.weights[name]] for phase in self._phases)]

    def rows_per_epoch(self, sizes: Mapping[str, int]) -> int:
        return self.epoch_rows or super().rows_per_epoch(sizes)

    def schedule(
        self,
        shuffles: Mapping[str, Shuffle],
        position_at: PositionAt,
        position: int,
        past: Sequence[Change],
        restarted: Sequence[str],
    ) -> Schedule:
        sizes = {name: shuffle.size for name, shuffle in shuffles.items()}
        plan = {0: self.weights or self._weights_by_size(sizes)}
        for phase in self._phases:
            needs_whole_rows = any(self.members[name].is_padded for name, weight in phase.weights.items() if weight)
            start = position_at(math.ceil(phase.after_tokens), needs_whole_rows)
            plan[max(next(reversed(plan)), start)] = phase.weights
        # In floats, 0.29 * 100 would round down to 28.
        caps = {name: math.floor(Fraction(str(passes)) * sizes[name]) for name, passes in self._max_passes.items()}
        return MixSchedule(shuffles, plan, caps, past, position, restarted)

    @cached_property
    def _phases(self) -> list[WeightPhase]:
        return parse_phases(WeightPhase, self.phases)

    @property
    def _max_passes(self) -> Mapping[str, float]:
        if isinstance(self.max_passes, int | float):
            return dict.fromkeys(self.members, self.max_passes)
        return dict(self.max_passes or {})

    def _weights_by_size(self, sizes: Mapping[str, int]) -> Mapping[str, float]:
        if self.temperature in (None, 1):
            return sizes
        # Six digits, since the last ones of a power differ between platforms, and all ranks need the same order.
        largest = max(sizes.values())
        return {name: float(f"{(size / largest) ** (1 / self.temperature):.6g}") for name, size in sizes.items()}

    def _check_names(self, by_name: Mapping[str, float], option: str) -> None:
        for name in by_name:
            if name not in self.sources:
                raise ConfigError(f'{option} names "{name}", which is not a source. {suggest(name, self.sources)}')

    def _check_weights(self, weights: Mapping[str, float], option: str) -> None:
        self._check_names(weights, option)
        for name in self.sources:
            if name not in weights:
                raise ConfigError(f'{option} gives no weight for "{name}". Add one; it may be 0.')
        if min(weights.values()) < 0 or not max(weights.values()):
            raise ConfigError(f"{option} must be 0 or more, and not all 0: {brief(weights)}.")
