"""Several sources in one stream."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from lm_datamodule.base.errors import ConfigError, brief, suggest
from lm_datamodule.base.validation import Checked, check_names
from lm_datamodule.order.batching import Cursor
from lm_datamodule.order.mixture import whole_weights
from lm_datamodule.sources.chars import Chars
from lm_datamodule.sources.chat import Chat
from lm_datamodule.sources.context import OpenContext, Vocabulary
from lm_datamodule.sources.examples import ExampleSource
from lm_datamodule.sources.qa import QA
from lm_datamodule.sources.shards import Shards
from lm_datamodule.sources.text import Text

Member = Text | Chars | Shards | QA | Chat


@dataclass(frozen=True)
class Phase(Checked):
    after_tokens: float
    """Rows so far times `seq_len`, padding included."""
    weights: Mapping[str, float]


@dataclass(frozen=True)
class Mix(Checked):
    """One endless stream from sources that share a vocabulary."""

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

    def vocabulary(self, context: OpenContext) -> Vocabulary:
        known: dict[str, Vocabulary] = {name: source.vocabulary(context) for name, source in self.sources.items()}
        first = max(known, key=lambda name: (known[name].name is not None, known[name].size is not None))
        for name, other in known.items():
            if not known[first].agrees_with(other.size, other.name):
                raise ConfigError(
                    f'Mix sources "{first}" ({known[first].size} ids) and "{name}" ({other.size} ids) have different '
                    "vocabularies, so one id would mean two things. Give them one tokenizer, or the same characters."
                )
        size = max(other.size or 0 for other in known.values()) or None
        return dataclasses.replace(known[first], size=size)

    def ever_draws(self, name: str) -> bool:
        return self.weights is None or any(
            weights[name] for weights in (self.weights, *(p.weights for p in self._phases()))
        )

    def plan(self, sizes: Mapping[str, int], seq_len: int, cursor: Cursor) -> dict[int, dict[str, int]]:
        """The weights, by the first position at which they hold in a run that stands at `cursor`."""
        plan = {0: sizes if self.weights is None else self.weights}
        for phase in self._phases():
            rows_to_go = int(-((cursor.tokens - phase.after_tokens) // seq_len))
            plan[max(0, cursor.consumed + rows_to_go)] = phase.weights
        return {position: whole_weights(weights) for position, weights in plan.items()}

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


Source = Member | Mix

BACKENDS: dict[str, type[Source]] = {kind.backend: kind for kind in (Text, Chars, Shards, QA, Chat, Mix)}


def source_from(source: Any) -> Source:
    """A source as it is, or from a mapping with `backend` and the options."""
    if isinstance(source, Source):
        return source
    if not isinstance(source, Mapping):
        raise ConfigError(
            f"source must be one such as Text('corpus/'), or a mapping with backend, not a {type(source).__name__}."
        )
    options = {key: value for key, value in source.items() if key != "_target_"}
    backend = options.get("backend") or str(source.get("_target_", "")).rpartition(".")[2].lower()
    if not backend:
        raise ConfigError(f"A source mapping needs backend. Choose from: {', '.join(BACKENDS)}.")
    if not isinstance(backend, str) or backend not in BACKENDS:
        raise ConfigError(f"There is no backend {brief(backend)}. {suggest(backend, BACKENDS)}")
    return BACKENDS[backend](**{str(key): value for key, value in options.items()})


def members_of(source: Source) -> dict[str, Member]:
    """A source that is no Mix is its own only member, and has no name."""
    return dict(source.sources) if isinstance(source, Mix) else {"": source}


def is_padded(source: Source) -> bool:
    return any(isinstance(member, ExampleSource) for member in members_of(source).values())
