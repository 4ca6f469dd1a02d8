"""The entries of the options `phases` and `skip`."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from lm_datamodule.base.errors import ConfigError, quoted_option
from lm_datamodule.base.validation import Checked, check_names


@dataclass(frozen=True)
class Phase(Checked):
    """A planned change."""

    after_tokens: float
    """Tokens trained on so far, on all ranks, padding included."""


@dataclass(frozen=True)
class ShapePhase(Phase):
    """A planned change of the batches' shape."""

    seq_len: int | None = None
    batch_size: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "seq_len", "batch_size")


@dataclass(frozen=True)
class WeightPhase(Phase):
    """A planned change of a Mix's weights."""

    weights: Mapping[str, float]


@dataclass(frozen=True)
class Skip(Checked):
    """On reaching optimizer step `step`, pass over the rows of `steps` steps."""

    step: int
    steps: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(0, "step")
        self._at_least(1, "steps")


_Entry = TypeVar("_Entry", bound=Phase | Skip)
_Phase = TypeVar("_Phase", bound=Phase)
_Given = Sequence[Mapping[str, Any]] | None


def parse_phases(kind: type[_Phase], given: _Given) -> list[_Phase]:
    phases = _parse_entries(kind, given, "phases")
    if phases and phases[0].after_tokens < 0:
        raise ConfigError(f"phases[0].after_tokens={phases[0].after_tokens} must be 0 or more.")
    for number, (before, phase) in enumerate(itertools.pairwise(phases), 1):
        if phase.after_tokens <= before.after_tokens:
            raise ConfigError(f"phases[{number}].after_tokens={phase.after_tokens} must be above the one before it.")
    return phases


def parse_skips(given: _Given) -> dict[int, int]:
    """Return the steps to pass over, by the step at which that happens."""
    skips: dict[int, int] = {}
    for skip in _parse_entries(Skip, given, "skip"):
        if skip.step in skips:
            raise ConfigError(f"skip names step {skip.step} twice. Make those one entry, with their steps added up.")
        skips[skip.step] = skip.steps
    return skips


def _parse_entries(kind: type[_Entry], given: _Given, option: str) -> list[_Entry]:
    fields, entries = dataclasses.fields(kind), []
    needed = [field.name for field in fields if field.default is dataclasses.MISSING]
    for number, entry in enumerate(given or ()):
        place = f"{option}[{number}]"
        check_names(entry, (field.name for field in fields), place)
        if not entry.keys() >= set(needed):
            raise ConfigError(f"{place} needs {' and '.join(needed)}, and is only {quoted_option(entry)}.")
        try:
            entries.append(kind(**entry))
        except ConfigError as error:
            raise ConfigError(place + str(error).removeprefix(kind.__name__)) from None
    return entries
