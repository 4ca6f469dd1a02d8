"""From a saved state, or from none, to a run on the data that is open now."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

from lm_datamodule.base.errors import ResumeError
from lm_datamodule.order.batching import START, Batching, Cursor
from lm_datamodule.order.plan import Layout
from lm_datamodule.order.timeline import RunSegment
from lm_datamodule.resume.course import schedule_at
from lm_datamodule.resume.identity import compare, identify
from lm_datamodule.resume.names import with_todays_names
from lm_datamodule.resume.run import History, Run, Status
from lm_datamodule.resume.state import is_of_a_mix
from lm_datamodule.sources.open_data import OpenData

RESTART_ADVICE = (
    'To keep the step count and start afresh only what changed, set on_change="restart". To take only the weights, '
    "call your model's load_from_checkpoint and pass no ckpt_path."
)
_ADDING_ADVICE = "To add files to a run, make a Mix with the old files as one source and the new files as another. "
_LENGTH_ADVICE = "A run keeps its seq_len: start it at the longest you may want, and train shorter with phases. "


def new_run(data: OpenData, start: Cursor = START) -> Run:
    history = History(list(identify(data).values()), [], {}, None)
    return Run(data, history, schedule_at(data, data.shuffles(), start, (), ()), start, Status.NEW)


def restored_run(state: Mapping[str, Any], data: OpenData, may_restart: bool, advice: str = RESTART_ADVICE) -> Run:
    """Raises if some source's training rows or their order are not those of `state`, unless it may restart."""
    joins_a_mix = data.source.is_mix and not is_of_a_mix(state)
    state = with_todays_names(state, data)
    changed, corrected, grown = compare(state, data)
    if changed:
        problems = dict.fromkeys(problem for found in changed.values() for problem in found)
        context = "the source is now a Mix, and none of its sources is the one that trained; " if joins_a_mix else ""
        if advice == RESTART_ADVICE:
            if any(own["seq_len"] != data.options.seq_len for own in state["sources"]):
                advice = _LENGTH_ADVICE + advice
            if grown:
                advice = _ADDING_ADVICE + advice
        refuse_or_warn(f"The checkpoint was made with other data: {context}{'; '.join(problems)}.", may_restart, advice)
    for reason in corrected.values():
        warnings.warn(reason, stacklevel=2)
    _warn_of_new_evaluation(state, data)
    _warn_of_idle_weights(state, data)
    cursor, restarted = Cursor(**state["cursor"]), [*changed, *corrected]
    history = History(
        list(state["sources"]),
        [RunSegment(Cursor(**own["start"]), Batching(**own["batching"])) for own in state["segments"]],
        {skip["step"]: skip["steps"] for skip in state["skips"]},
        next((Layout(**layout) for layout in state["layouts"]), None),
    )
    changes = state["changes"]
    if restarted and not data.source.is_mix:  # then nothing is left that could go on
        cursor, history = dataclasses.replace(cursor, index=0, lap=0, position=0), History([], [], history.skips, None)
        changes, restarted = (), []
    order_names = {own["name"]: own["order_name"] for own in history.identities if own["name"] not in restarted}
    current = [own | {"order_name": order_names.get(own["name"], own["name"])} for own in identify(data).values()]
    for own in history.identities:
        name = next((name for name in data.members if data.source.stored_name(name) == own["name"]), None)
        if name is not None and name not in restarted and (groups := data.members[name].train.groups) is not None:
            groups.take_up(own["progress"])
    earlier = [identity | {"held_out": current[0]["held_out"]} for identity in history.identities]
    history.identities = list({identity["name"]: identity for identity in (*earlier, *current)}.values())
    schedule = schedule_at(data, data.shuffles(order_names), cursor, changes, restarted)
    return Run(data, history, schedule, cursor, Status.RESTORED)


def _warn_of_new_evaluation(state: Mapping[str, Any], data: OpenData) -> None:
    """A split that is evaluated only from now on was not masked in the steps so far."""
    members, seen = {data.source.stored_name(name): name for name in data.members}, {}
    for identity in state["sources"] if state["cursor"]["consumed"] else ():
        name = members.get(identity["name"])
        for held in (held for held in data.held_out if held.fingerprint not in identity.get("held_out", ())):
            if name is None:  # the source has left the Mix, and cannot be searched
                may_have_trained = not held.is_share
            else:  # before version 3, a stream left out what it evaluated itself
                is_left_out = identity["version"] < 3 and identity.get("stream") and held.member == name
                may_have_trained = not is_left_out and data.may_train_on(name, held)
            if may_have_trained:
                seen[held.description.replace("{}", held.encoded.contents[0][0])] = True
    if seen:
        warnings.warn(
            f"The steps before the checkpoint may have trained on data that is evaluated: {'; '.join(seen)}. "
            "From here on it is masked, but its loss may be too low.",
            stacklevel=2,
        )


def _warn_of_idle_weights(state: Mapping[str, Any], data: OpenData) -> None:
    """The weights of a phase that is over have been edited, and those of the phase under way have not."""
    edited, current = set(), 0.0
    for identity in (stored for stored in state["sources"] if stored["name"] in data.source.names_in_batches):
        before, planned = dict(identity.get("weights", ())), data.source.planned_weights(identity["name"])
        begun = {tokens: weight for tokens, weight in planned if tokens <= state["cursor"]["tokens"]}
        edited |= {tokens for tokens, weight in begun.items() if before.get(tokens, weight) != weight}
        current = max(begun, default=0)
        if current not in before:  # the phase under way is new
            return
    if edited and current not in edited:
        warnings.warn(
            f"The Mix's weights from {min(edited):,.0f} tokens on were edited, which has no effect: the run is in the "
            f"phase after {current:,.0f} tokens. Edit the weights of that phase.",
            stacklevel=2,
        )


def refuse_missed_skips(run: Run, skips: Mapping[int, int]) -> None:
    cursor = run.cursor
    for step, steps in skips.items():
        if (step < cursor.step or step <= cursor.last_skip) and (done := run.history.skips.get(step)) != steps:
            past = "trained on those rows" if done is None else f"skipped {done} steps there"
            raise ResumeError(
                f"skip has {steps} steps at step {step}, but the checkpoint is from step {cursor.step} and has {past}. "
                f"Resume from a checkpoint of before step {step}, or take that entry out."
            )


def refuse_or_warn(problem: str, may_restart: bool, advice: str = RESTART_ADVICE) -> None:
    if not may_restart:
        raise ResumeError(f"{problem} {advice}")
    warnings.warn(f'{problem} That data starts afresh, since on_change="restart".', stacklevel=3)
