"""The conventions that a stored run gives the sources of today's config."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from lm_datamodule.resume.held_out_pieces import held_out_pieces
from lm_datamodule.sources.context import OpenContext
from lm_datamodule.sources.conventions import Conventions


def conventions_for(context: OpenContext, state: Mapping[str, Any] | None) -> dict[str, Conventions]:
    """By member. One that the state does not know gets those of a new run."""
    source = context.source
    stored = {identity["name"]: identity for identity in state["sources"]} if state else {}
    found = {}
    for name, member in source.members.items():
        found[name] = new = member.conventions(context)
        identity = stored.get(source.stored_name(name), {})
        if (identity.get("backend"), identity.get("stream", False)) == (member.backend, member.is_streamed):
            today = new.today and (identity["conventions"].get("today") or new.today)
            kept = identity["conventions"] | {"today": today}
            found[name] = dataclasses.replace(new, **kept, hold_out_pieces=held_out_pieces)
    return found
