"""Makes a run on the data that is open now, from a saved state or from none."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

from lm_datamodule.base.errors import ResumeError
from lm_datamodule.order.batching import START, Batching, Cursor
from lm_datamodule.order.plan import Topology
from lm_datamodule.order.step_schedule import ScheduleSegment
from lm_datamodule.resume.fingerprints import Fingerprint, compare, fingerprints_of
from lm_datamodule.resume.names import with_todays_names
from lm_datamodule.resume.run import History, Run, Status
from lm_datamodule.resume.run_schedule import schedule_at
from lm_datamodule.resume.state import is_of_a_mix
from lm_datamodule.sources.open_data import OpenData

_RESTART_ADVICE = (
    'To keep the step count and start afresh only what changed, set on_change="restart". To take only the weights, '
    "call your model's load_from_checkpoint and pass no ckpt_path."
)
_ADDING_ADVICE = "To add files to a run, make a Mix with the old files as one source and the new files as another. "
_LENGTH_ADVICE = "A run keeps its seq_len: start it at the longest you may want, and train shorter with phases. "


def new_run(data: OpenData, start: Cursor = START) -> Run:
    history = History(list(fingerprints_of(data).values()), [], {}, None)
    return Run(data, history, schedule_at(data, data.shuffles(), start, (), ()), start, Status.NEW)


def restored_run(state: Mapping[str, Any], data: OpenData, may_restart: bool, advice: str | None = None) -> Run:
    """Return the run that goes on from a state.

    Raise if some source's training rows or their order have changed, unless it may restart. `advice` replaces the
    usual end of that error.
    """
    joins_a_mix = data.source.is_mix and not is_of_a_mix(state)
    state = with_todays_names(state, data)
    changed, corrected, grown = compare(state, data)
    if changed:
        problems = dict.fromkeys(problem for found in changed.values() for problem in found)
        context = "the source is now a Mix, and none of its sources is the one that trained; " if joins_a_mix else ""
        advice = advice or _advice_on_change(state, data, has_more_files=bool(grown))
        refuse_or_warn(f"The checkpoint was made with other data: {context}{'; '.join(problems)}.", may_restart, advice)
    for reason in corrected.values():
        warnings.warn(reason, stacklevel=2)
    _warn_of_new_evaluation(state, data)
    _warn_of_idle_weights(state, data)
    return _run_from(state, data, restarted=[*changed, *corrected])


def _advice_on_change(state: Mapping[str, Any], data: OpenData, has_more_files: bool) -> str:
    has_other_seq_len = any(fingerprint["seq_len"] != data.options.seq_len for fingerprint in state["sources"])
    return (_ADDING_ADVICE if has_more_files else "") + (_LENGTH_ADVICE if has_other_seq_len else "") + _RESTART_ADVICE


def _run_from(state: Mapping[str, Any], data: OpenData, restarted: list[str]) -> Run:
    """Return the state's run, in which the `restarted` sources begin a new pass."""
    cursor, history, changes = Cursor(**state["cursor"]), _history_in(state), state["changes"]
    if restarted and not data.source.is_mix:  # then nothing is left that could go on
        cursor = dataclasses.replace(cursor, index=0, lap=0, position=0)
        history, changes, restarted = History([], [], history.skips, None), (), []
    continued = {
        fingerprint["name"]: fingerprint for fingerprint in history.fingerprints if fingerprint["name"] not in restarted
    }
    order_names = {name: fingerprint["order_name"] for name, fingerprint in continued.items()}
    history.fingerprints = _updated_fingerprints(history.fingerprints, data, order_names)
    for name, member in data.members.items():
        fingerprint = continued.get(data.source.stored_name(name))
        if fingerprint is not None and member.train.groups is not None:
            member.train.groups.take_up(fingerprint["progress"])
    schedule = schedule_at(data, data.shuffles(order_names), cursor, changes, restarted)
    return Run(data, history, schedule, cursor, Status.RESTORED)


def _history_in(state: Mapping[str, Any]) -> History:
    segments = [
        ScheduleSegment(Cursor(**stored["start"]), Batching(**stored["batching"])) for stored in state["segments"]
    ]
    skips = {skip["step"]: skip["steps"] for skip in state["skips"]}
    topology = Topology(**state["layouts"][0]) if state["layouts"] else None
    return History(list(state["sources"]), segments, skips, topology)


def _updated_fingerprints(
    stored: list[Fingerprint], data: OpenData, order_names: Mapping[str, str]
) -> list[Fingerprint]:
    """Return today's fingerprints, with these `order_names`, and the stored ones of sources that have left a Mix."""
    current = list(fingerprints_of(data).values())
    updated = {fingerprint["name"]: fingerprint | {"held_out": current[0]["held_out"]} for fingerprint in stored}
    for fingerprint in current:
        name = fingerprint["name"]
        updated[name] = fingerprint | {"order_name": order_names.get(name, name)}
    return list(updated.values())


def _warn_of_new_evaluation(state: Mapping[str, Any], data: OpenData) -> None:
    """Warn of a split that is evaluated only from now on, and so was not masked in the steps so far."""
    if not state["cursor"]["consumed"]:
        return
    members = {data.source.stored_name(name): name for name in data.members}
    descriptions = []
    for fingerprint in state["sources"]:
        name = members.get(fingerprint["name"])
        for held in data.held_out:
            if held.fingerprint in fingerprint.get("held_out", ()):
                continue
            if name is None:  # the source has left the Mix, and cannot be searched
                may_have_trained = not held.is_share
            else:  # before version 3, a stream left out what it evaluated itself
                is_left_out = fingerprint["version"] < 3 and fingerprint.get("stream") and held.member == name
                may_have_trained = not is_left_out and data.may_train_on(name, held)
            if may_have_trained:
                descriptions.append(held.description.replace("{}", held.encoded.contents[0][0]))
    if descriptions:
        seen = "; ".join(dict.fromkeys(descriptions))
        warnings.warn(
            f"The steps before the checkpoint may have trained on data that is evaluated: {seen}. "
            "From here on it is masked, but its loss may be too low.",
            stacklevel=2,
        )


def _warn_of_idle_weights(state: Mapping[str, Any], data: OpenData) -> None:
    """Warn if the weights of a phase that is over have been edited, and those of the phase under way have not."""
    edited, current = set(), 0.0
    for fingerprint in state["sources"]:
        if fingerprint["name"] not in data.source.names_in_batches:
            continue
        before, planned = dict(fingerprint.get("weights", ())), data.source.planned_weights(fingerprint["name"])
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
        is_past, done = step < cursor.step or step <= cursor.last_skip, run.history.skips.get(step)
        if is_past and done != steps:
            past = "trained on those rows" if done is None else f"skipped {done} steps there"
            raise ResumeError(
                f"skip has {steps} steps at step {step}, but the checkpoint is from step {cursor.step} and has {past}. "
                f"Resume from a checkpoint of before step {step}, or take that entry out."
            )


def refuse_or_warn(problem: str, may_restart: bool, advice: str = _RESTART_ADVICE) -> None:
    if not may_restart:
        raise ResumeError(f"{problem} {advice}")
    warnings.warn(f'{problem} That data starts afresh, since on_change="restart".', stacklevel=3)
