"""A run's way through its data: what a state saves, and what a resume makes of it."""

import copy
import dataclasses
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from lm_datamodule.base.errors import ResumeError
from lm_datamodule.order.batching import Batching, Cursor
from lm_datamodule.order.schedule import Schedule
from lm_datamodule.resume.identity import Identity, compare, identify
from lm_datamodule.resume.state import VERSION
from lm_datamodule.sources.context import Vocabulary
from lm_datamodule.sources.open_data import OpenData

RESTART_ADVICE = (
    'To keep the step count and start afresh only what changed, set on_change="restart". To take only the weights, '
    "call your model's load_from_checkpoint and pass no ckpt_path."
)


class RunSegment(NamedTuple):
    """From `start` until the next segment, the run moved at this batching. That is all that tracing a step needs."""

    start: Cursor
    batching: Batching


@dataclass
class Run:
    identities: list[Identity]
    """Those of sources that have left a Mix too."""
    schedule: Schedule
    start: Cursor = field(default_factory=Cursor)
    """Where the last segment started, or where the next will."""
    segments: list[RunSegment] = field(default_factory=list)

    @classmethod
    def fresh(cls, data: OpenData) -> Self:
        return cls(list(identify(data).values()), data.schedule())

    @classmethod
    def restored(
        cls, state: Mapping[str, Any], data: OpenData, may_restart: bool, advice: str = RESTART_ADVICE
    ) -> Self:
        """Raises if the training rows or their order are not those of `state`, unless those sources may restart."""
        changed, corrected = compare(state, data)
        if changed:
            problems = dict.fromkeys(problem for found in changed.values() for problem in found)
            refuse_or_warn(f"The checkpoint was made with other data: {'; '.join(problems)}.", may_restart, advice)
        for reason in corrected.values():
            warnings.warn(reason, stacklevel=2)
        cursor, restarted = Cursor(**state["cursor"]), [*changed, *corrected]
        if restarted and not (data.source.is_endless and state["changes"]):  # no source is left that could go on
            cursor = dataclasses.replace(cursor, lap=0, position=0)
            return cls(list(identify(data).values()), data.schedule(cursor), cursor)
        segments = [
            RunSegment(Cursor(**segment["start"]), Batching(**segment["batching"])) for segment in state["segments"]
        ]
        identities = {identity["name"]: identity for identity in (*state["sources"], *identify(data).values())}
        return cls(list(identities.values()), data.schedule(cursor, state["changes"], restarted), cursor, segments)

    def begin(self, cursor: Cursor, batching: Batching) -> None:
        """Note a segment, unless the last one already leads here."""
        self.start = cursor
        self.segments = [segment for segment in self.segments if segment.start.batches < cursor.batches]
        if self.segments:
            start, last = self.segments[-1]
            if last == batching and last.advance(start, cursor.batches - start.batches) == cursor:
                return
        self.segments.append(RunSegment(cursor, batching))

    def state(self, cursor: Cursor, vocabulary: Vocabulary) -> dict[str, Any]:
        changes = self.schedule.changes
        return copy.deepcopy(
            {
                "version": VERSION,
                "cursor": dataclasses.asdict(cursor),
                "segments": tuple(
                    {"start": dataclasses.asdict(start), "batching": dataclasses.asdict(batching)}
                    for start, batching in self.segments
                ),
                "changes": tuple(change for change in changes if change["position"] <= cursor.consumed),
                "sources": tuple(self.identities),
                "vocabulary": {"size": vocabulary.size, "name": vocabulary.name},
            }
        )


def refuse_or_warn(problem: str, may_restart: bool, advice: str = RESTART_ADVICE) -> None:
    if not may_restart:
        raise ResumeError(f"{problem} {advice}")
    warnings.warn(f'{problem} That data starts afresh, since on_change="restart".', stacklevel=3)
