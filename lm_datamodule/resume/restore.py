"""From a saved state, or from none, to a run on the data that is open now."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

from lm_datamodule.base.errors import ResumeError
from lm_datamodule.order.batching import START, Batching, Cursor
from lm_datamodule.resume.identity import compare, identify
from lm_datamodule.resume.run import Run, RunSegment, Status
from lm_datamodule.resume.state import is_of_a_mix
from lm_datamodule.sources.open_data import OpenData

RESTART_ADVICE = (
    'To keep the step count and start afresh only what changed, set on_change="restart". To take only the weights, '
    "call your model's load_from_checkpoint and pass no ckpt_path."
)


def new_run(data: OpenData, start: Cursor = START, status: Status = Status.NEW) -> Run:
    return Run(list(identify(data).values()), data.schedule(start), start, [], status)


def restored_run(state: Mapping[str, Any], data: OpenData, may_restart: bool, advice: str = RESTART_ADVICE) -> Run:
    """Raises if some source's training rows or their order are not those of `state`, unless it may restart."""
    changed, corrected = compare(state, data)
    if changed:
        problems = dict.fromkeys(problem for found in changed.values() for problem in found)
        refuse_or_warn(f"The checkpoint was made with other data: {'; '.join(problems)}.", may_restart, advice)
    for reason in corrected.values():
        warnings.warn(reason, stacklevel=2)
    cursor, restarted = Cursor(**state["cursor"]), [*changed, *corrected]
    if restarted and not (is_of_a_mix(state) and data.source.is_mix):  # then nothing is left that could go on
        return new_run(data, dataclasses.replace(cursor, lap=0, position=0), Status.RESTORED)
    identities = {identity["name"]: identity for identity in (*state["sources"], *identify(data).values())}
    schedule = data.schedule(cursor, state["changes"], restarted)
    segments = [RunSegment(Cursor(**own["start"]), Batching(**own["batching"])) for own in state["segments"]]
    return Run(list(identities.values()), schedule, cursor, segments, Status.RESTORED)


def refuse_or_warn(problem: str, may_restart: bool, advice: str = RESTART_ADVICE) -> None:
    if not may_restart:
        raise ResumeError(f"{problem} {advice}")
    warnings.warn(f'{problem} That data starts afresh, since on_change="restart".', stacklevel=3)
