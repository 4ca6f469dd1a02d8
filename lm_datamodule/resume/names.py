"""Which of a state's sources is which of today's. A source is known by its files and options, and then by its name."""

from collections.abc import Mapping
from typing import Any

from lm_datamodule.order.schedule import Change
from lm_datamodule.resume.identity import Identity, changed_inputs, identify
from lm_datamodule.resume.state import is_of_a_mix
from lm_datamodule.sources.open_data import OpenData


def with_todays_names(state: Mapping[str, Any], data: OpenData) -> Mapping[str, Any]:
    """The state as it would be had its sources always had the names that they have in this Mix."""
    if not data.source.is_mix:
        return state
    identities = identify(data)

    def changes(stored: Identity, name: str) -> int:
        return len(list(changed_inputs({**stored, "name": name}, identities[name], data.members[name])))

    def distance(name: str) -> tuple[bool, int, bool]:
        (stored,) = state["sources"]
        return identities[name]["backend"] != stored["backend"], changes(stored, name), not data.source.trains_on(name)

    if not is_of_a_mix(state):
        return _joined(state, min(data.members, key=distance))
    unmatched = {s["name"]: s for s in state["sources"] if s["name"] not in identities or changes(s, s["name"])}
    settled = {stored["name"] for stored in state["sources"]} - unmatched.keys()
    names: dict[str, str] = {}
    for name in (name for name in data.members if name not in settled):
        same = (old for old, stored in unmatched.items() if old not in names and not changes(stored, name))
        if (old := next(same, None)) is not None:
            names[old] = name
    # A source that has left keeps its cursor, also where another has taken its name.
    names |= {
        old: f"{old} (until step {state['cursor']['step']})"
        for old in unmatched.keys() - names.keys()
        if old in names.values()
    }
    return _renamed(state, names) if names else state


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


def _joined(state: Mapping[str, Any], name: str) -> dict[str, Any]:
    """A single source's state, as if that source had been in a Mix under this name."""
    (identity,), cursor = state["sources"], state["cursor"]
    given, position = cursor["lap"] * identity["rows"] + cursor["position"], cursor["consumed"]
    if state["changes"]:  # a stream's order has been that of a Mix all along
        given, position = 0, state["changes"][0]["position"]
    joining = Change(position=position, weights={name: 1}, rows_given={name: given}, restarted=[])
    return {**state, "sources": ({**identity, "name": name},), "changes": (joining,)}
