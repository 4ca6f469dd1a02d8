"""The data state as checkpoints store it, and the way from each earlier version to the current one.

    version     2
    cursor      where the run stands: the fields of `Cursor`
    segments    how it got there: for each `RunSegment`, the fields of its "start" and of its "batching"
    changes     a Mix's weights so far, each a `Change`. Empty for a single source
    sources     the identity of each source, as `identity.identify` gives it
    vocabulary  its "size", and as "name" the hash of which token has which id

Its keys are the same for every run, and what varies in length is a tuple. torch.distributed.checkpoint needs both: it
loads into the keys of a fresh state, and looks inside lists and mappings but not tuples.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lm_datamodule.base.errors import ResumeError

VERSION = 2
STATE_FILE = "data_state.json"
"""What holds the state in the checkpoint folders of TransformersTrainer."""
_KEYS = {"cursor", "changes", "sources", "vocabulary"}


def current_state(state: Any) -> dict[str, Any]:
    """A state of any version so far, in the current one."""
    version = state.get("version") if isinstance(state, Mapping) else None
    if isinstance(version, int) and version > VERSION:
        raise ResumeError(f"The data state has version {version}, and this release reads {VERSION}. Upgrade it.")
    if version not in (1, 2) or not state.keys() >= _KEYS | {"legs" if version == 1 else "segments"}:
        raise ResumeError("This is not a whole LMDataModule state. Pass what state_dict() returned.")
    return _from_version_1(state) if version == 1 else dict(state)


def _from_version_1(state: Mapping[str, Any]) -> dict[str, Any]:
    """Version 1 counted rows and not tokens, and its identities have no checksums."""
    latest = next(iter(state["changes"][-1]["weights"] if state["changes"] else state["sources"]))
    seq_len = state["sources"][latest]["seq_len"]

    def with_tokens(cursor: Mapping[str, int]) -> dict[str, int]:
        return {**cursor, "tokens": cursor["consumed"] * seq_len}

    return {
        "version": 2,
        "cursor": with_tokens(state["cursor"]),
        "segments": tuple(
            {"start": with_tokens(leg["start"]), "batching": {**leg["pace"], "seq_len": seq_len}}
            for leg in state["legs"]
        ),
        "changes": tuple(
            {
                "position": change["position"],
                "weights": change["weights"],
                "rows_given": change["cursors"],
                "restarted": [],
            }
            for change in state["changes"]
        ),
        "sources": tuple({"name": name, "version": 1, **identity} for name, identity in state["sources"].items()),
        "vocabulary": dict(state["vocabulary"]),
    }


def vocabulary_in(state: Mapping[str, Any]) -> tuple[int | None, str | None]:
    """Its size and its hash."""
    return state["vocabulary"]["size"], state["vocabulary"]["name"]


def is_of_a_mix(state: Mapping[str, Any]) -> bool:
    return bool(state["changes"])


def state_in(checkpoint: Any) -> dict[str, Any]:
    """The data state in a checkpoint's file or folder, a loaded checkpoint or a state itself."""
    if isinstance(checkpoint, str | os.PathLike):
        checkpoint = _load(Path(checkpoint))
    for state in [checkpoint, *checkpoint.values()] if isinstance(checkpoint, Mapping) else []:
        if isinstance(state, Mapping) and state.keys() >= _KEYS:
            return current_state(state)
    raise ResumeError("The checkpoint holds no LMDataModule state. Give one that was saved with this DataModule.")


def _load(path: Path) -> Any:
    try:
        if (path / STATE_FILE).exists():
            return json.loads((path / STATE_FILE).read_bytes())
        import torch

        file = path / "meta.pt" if path.is_dir() else path  # a sharded checkpoint keeps all but the weights there
        return torch.load(file, map_location="meta", weights_only=True, mmap=True)
    except Exception as error:
        raise ResumeError(
            f"{path} cannot be loaded as a plain checkpoint ({type(error).__name__}). Check the path. "
            "If it holds objects that you trust, load it yourself and pass the result."
        ) from None
