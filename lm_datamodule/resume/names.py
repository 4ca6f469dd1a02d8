"""Matches a state's sources to today's. A source is known by its files and options, and then by its name."""

from collections.abc import Callable, Mapping
from typing import Any

from lm_datamodule.order.schedule import Change
from lm_datamodule.resume.fingerprints import Fingerprint, changed_inputs, fingerprints_of
from lm_datamodule.resume.state import is_of_a_mix
from lm_datamodule.sources.open_data import OpenData


def with_todays_names(state: Mapping[str, Any], data: OpenData) -> Mapping[str, Any]:
    """Return the state as it would be had its sources always had the names that they have in this Mix."""
    if not data.source.is_mix:
        return state
    fingerprints = fingerprints_of(data)

    def count_changes(stored: Fingerprint, name: str) -> int:
        return len(list(changed_inputs({**stored, "name": name}, fingerprints[name], data.members[name])))

    if is_of_a_mix(state):
        new_names = _new_names(state, list(data.members), count_changes)
        return _renamed(state, new_names) if new_names else state

    (single,) = state["sources"]

    def distance(name: str) -> tuple[bool, int, bool]:
        has_other_backend = fingerprints[name]["backend"] != single["backend"]
        return has_other_backend, count_changes(single, name), not data.source.trains_on(name)

    return _as_member_of_mix(state, min(data.members, key=distance))


def _new_names(
    state: Mapping[str, Any], members: list[str], count_changes: Callable[[Fingerprint, str], int]
) -> dict[str, str]:
    """Return the new name of each stored source that needs one, by its old name."""
    stored = {fingerprint["name"]: fingerprint for fingerprint in state["sources"]}
    unchanged = {name for name in members if name in stored and not count_changes(stored[name], name)}
    unmatched = [name for name in stored if name not in unchanged]
    new_names: dict[str, str] = {}
    for name in members:
        if name in unchanged:
            continue
        old = next((old for old in unmatched if not count_changes(stored[old], name)), None)
        if old is not None:
            new_names[old] = name
            unmatched.remove(old)
    # A source that has left keeps its cursor, also where another has taken its name.
    displaced = [old for old in unmatched if old in new_names.values()]
    return new_names | {old: f"{old} (until step {state['cursor']['step']})" for old in displaced}


def _renamed(state: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    def by_new_names(numbers: Mapping[str, int]) -> dict[str, int]:
        return {names.get(name, name): number for name, number in numbers.items()}

    changes = tuple(
        Change(
            position=change["position"],
            weights=by_new_names(change["weights"]),
            rows_given=by_new_names(change["rows_given"]),
            restarted=[names.get(name, name) for name in change["restarted"]],
        )
        for change in state["changes"]
    )
    sources = tuple({**stored, "name": names.get(stored["name"], stored["name"])} for stored in state["sources"])
    return {**state, "sources": sources, "changes": changes}


def _as_member_of_mix(state: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Return a single source's state as if that source had been in a Mix under this name."""
    (fingerprint,), cursor = state["sources"], state["cursor"]
    given, position = cursor["lap"] * fingerprint["rows"] + cursor["position"], cursor["consumed"]
    if state["changes"]:  # a stream's order has been that of a Mix all along
        given, position = 0, state["changes"][0]["position"]
    joining = Change(position=position, weights={name: 1}, rows_given={name: given}, restarted=[])
    return {**state, "sources": ({**fingerprint, "name": name},), "changes": (joining,)}
