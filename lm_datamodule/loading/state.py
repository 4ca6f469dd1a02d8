"""A run's way through its data, and the state that checkpoints keep of it."""

import copy
import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lm_datamodule.errors import ResumeError
from lm_datamodule.loading.data import Data
from lm_datamodule.loading.identity import differences, identify
from lm_datamodule.order.pace import Cursor, Pace
from lm_datamodule.order.schedule import Schedule
from lm_datamodule.sources.context import Vocabulary

VERSION = 1
RESTART_HINT = 'To keep the step count and start the data afresh, set on_change="restart".'


class Leg(NamedTuple):
    """From `start` until the next leg, the run moved at this pace. That is all that tracing a step needs."""

    start: Cursor
    pace: Pace


@dataclass
class Run:
    identities: dict[str, dict[str, Any]]
    """By source name, those that have left a mix too."""
    schedule: Schedule | None
    start: Cursor = field(default_factory=Cursor)
    """Where the last leg started, or where the next will."""
    legs: list[Leg] = field(default_factory=list)

    @classmethod
    def fresh(cls, data: Data, start: Cursor | None = None) -> "Run":
        return cls(identify(data), data.schedule(), start or Cursor())

    @classmethod
    def restored(cls, state: Mapping[str, Any], data: Data) -> "Run":
        """Raises if the training rows or their order are not those of `state`."""
        changes = list(differences(state["sources"], data))
        if not data.vocabulary.agrees_with(**state["vocabulary"]):
            changes.insert(0, vocabulary_change(state, data.vocabulary))
        if changes:
            raise ResumeError(f"The checkpoint was made with other data: {'; '.join(changes)}. {RESTART_HINT}")
        cursor = Cursor(**state["cursor"])
        legs = [Leg(Cursor(**leg["start"]), Pace(**leg["pace"])) for leg in state["legs"]]
        schedule = data.schedule(state["changes"], cursor.consumed)
        return cls({**state["sources"], **identify(data)}, schedule, cursor, legs)

    def begin(self, cursor: Cursor, pace: Pace) -> None:
        """Note a leg, unless the last one already leads here."""
        self.start = cursor
        self.legs = [leg for leg in self.legs if leg.start.batches < cursor.batches]
        if self.legs:
            start, last = self.legs[-1]
            if last == pace and last.advance(start, cursor.batches - start.batches) == cursor:
                return
        self.legs.append(Leg(cursor, pace))

    def state(self, cursor: Cursor, vocabulary: Vocabulary) -> dict[str, Any]:
        changes = self.schedule.changes if self.schedule is not None else []
        return copy.deepcopy(
            {
                "version": VERSION,
                "cursor": dataclasses.asdict(cursor),
                "legs": [
                    {"start": dataclasses.asdict(start), "pace": dataclasses.asdict(pace)} for start, pace in self.legs
                ],
                "changes": [change for change in changes if change["position"] <= cursor.consumed],
                "sources": self.identities,
                "vocabulary": {"size": vocabulary.size, "name": vocabulary.name},
            }
        )


def check_version(state: Any) -> None:
    version = state.get("version") if isinstance(state, Mapping) else None
    if isinstance(version, int) and version > VERSION:
        raise ResumeError(f"The data state has version {version}, and this release reads {VERSION}. Upgrade it.")
    if version != VERSION or not state.keys() >= {"cursor", "legs", "changes", "sources", "vocabulary"}:
        raise ResumeError("This is not a whole LMDataModule state. Pass what state_dict() returned.")


def vocabulary_change(state: Mapping[str, Any], vocabulary: Vocabulary) -> str:
    sizes = f"{state['vocabulary']['size']} ids then, {vocabulary.size} now"
    return f"the vocabulary of the tokenizer or alphabet is another ({sizes})"


def state_in(checkpoint: Any) -> Mapping[str, Any]:
    """The data state in a checkpoint file, a loaded checkpoint or a state itself."""
    if isinstance(checkpoint, str | os.PathLike):
        import torch

        try:
            checkpoint = torch.load(checkpoint, map_location="meta", weights_only=True, mmap=True)
        except Exception as error:
            raise ResumeError(
                f"{checkpoint} cannot be loaded as a plain checkpoint ({type(error).__name__}). Check the path. "
                "If it holds objects that you trust, load it yourself and pass the result."
            ) from None
    candidates = [checkpoint, *checkpoint.values()] if isinstance(checkpoint, Mapping) else []
    for state in (state for state in candidates if isinstance(state, Mapping) and "legs" in state):
        check_version(state)
        return state
    raise ResumeError("The checkpoint holds no LMDataModule state. Give one that was saved with this DataModule.")
