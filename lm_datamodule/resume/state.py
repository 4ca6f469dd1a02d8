"""The data state as checkpoints store it, and the way from each earlier version to the current one.

    version     3
    cursor      where the run stands: the fields of `Cursor`
    segments    how it got there: for each `ScheduleSegment`, the fields of its "start" and of its "batching"
    layouts     the fields of the `Topology` of its latest loop. Empty before the first
    skips       the entries of `skip` that are behind it
    changes     a Mix's weights so far, each a `Change`. A stream has one, and any other single source none
    sources     each source's fingerprint, as `fingerprints_of` gives it. A stream's also has its "progress"
    vocabulary  its "size", and as "name" the hash of which token has which id

A state's keys are the same for every run, and what varies in length is a tuple. torch.distributed.checkpoint needs
both: it loads into the keys of a fresh state, and looks inside lists and mappings but not tuples.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lm_datamodule.base.errors import ResumeError

VERSION = 3
STATE_FILE = "data_state.json"
"""The file that holds the state in the checkpoint folders of TransformersTrainer."""
_KEYS = {"cursor", "changes", "sources", "vocabulary"}
_CONVENTIONS_OF_VERSION_2 = {"split_keys": "rendered", "stream_validation": "pieces", "tokenizer": "file"}


def current_state(state: Any) -> dict[str, Any]:
    """Convert a state of any version so far to the current version."""
    version = state.get("version") if isinstance(state, Mapping) else None
    if isinstance(version, int) and version > VERSION:
        raise ResumeError(f"The data state has version {version}, and this release reads {VERSION}. Upgrade it.")
    needed = _KEYS | ({"legs"} if version == 1 else {"segments", "layouts", "skips"})
    if version not in range(1, VERSION + 1) or not state.keys() >= needed:
        raise ResumeError("This is not a whole LMDataModule state. Pass what state_dict() returned.")
    state = _from_version_1(state) if version == 1 else dict(state)
    return state if version == VERSION else _from_version_2(state)


def _from_version_2(state: Mapping[str, Any]) -> dict[str, Any]:
    """Version 2 had no choice of conventions, and did not store the date that a template printed."""
    sources = tuple({**fingerprint, "conventions": _CONVENTIONS_OF_VERSION_2} for fingerprint in state["sources"])
    return {**state, "version": 3, "sources": sources}


def _from_version_1(state: Mapping[str, Any]) -> dict[str, Any]:
    """Version 1 counted rows and not tokens, and its fingerprints have no checksums."""
    current_names = state["changes"][-1]["weights"] if state["changes"] else state["sources"]
    seq_len = state["sources"][next(iter(current_names))]["seq_len"]
    paces = [leg["pace"] for leg in state["legs"]]

    def cursor_of(cursor: Mapping[str, int], pace: Mapping[str, int] | None) -> dict[str, int]:
        index = 0
        if pace is not None:  # it was counted back from the end of the epoch
            rows, size = pace["epoch_rows"], pace["batch_size"] * pace["ranks"]
            index = min(pace["epoch_batches"], rows // size - max(0, rows - cursor["position"]) // size)
        return {**cursor, "index": index, "tokens": cursor["consumed"] * seq_len, "last_skip": -1}

    def batching_of(pace: Mapping[str, int]) -> dict[str, int]:
        return {**{name: value for name, value in pace.items() if name != "epoch_rows"}, "seq_len": seq_len}

    def topology_of(pace: Mapping[str, int]) -> dict[str, int | None]:
        is_limited = pace["epoch_batches"] < pace["epoch_rows"] // (pace["batch_size"] * pace["ranks"])
        same = {name: pace[name] for name in ("batch_size", "ranks", "accumulate", "overfit")}
        return {**same, "epoch_multiple": 1, "limit": pace["epoch_batches"] if is_limited else None}

    return {
        "version": 2,
        "cursor": cursor_of(state["cursor"], paces[-1] if paces else None),
        "segments": tuple(
            {"start": cursor_of(leg["start"], leg["pace"]), "batching": batching_of(leg["pace"])}
            for leg in state["legs"]
        ),
        "layouts": tuple(map(topology_of, paces[-1:])),
        "skips": (),
        "changes": tuple(
            {
                "position": change["position"],
                "weights": change["weights"],
                "rows_given": change["cursors"],
                "restarted": [],
            }
            for change in state["changes"]
        ),
        "sources": tuple(
            {"name": name, "order_name": name, "version": 1, **fingerprint}
            for name, fingerprint in state["sources"].items()
        ),
        "vocabulary": dict(state["vocabulary"]),
    }


def vocabulary_in(state: Mapping[str, Any]) -> tuple[int | None, str | None]:
    """Return the size and the hash of the state's vocabulary."""
    return state["vocabulary"]["size"], state["vocabulary"]["name"]


def is_of_a_mix(state: Mapping[str, Any]) -> bool:
    return bool(state["sources"][0]["name"])


def state_in(checkpoint: Any) -> dict[str, Any]:
    """Return the data state in a checkpoint's file or folder, a loaded checkpoint or a state itself."""
    if isinstance(checkpoint, str | os.PathLike):
        checkpoint = _load(Path(checkpoint))
    candidates = [checkpoint, *checkpoint.values()] if isinstance(checkpoint, Mapping) else []
    for state in candidates:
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
