"""Small facts that are slow to work out, such as a file's hash. Losing one costs only time."""

import contextlib
import functools
import os
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import orjson

from lm_datamodule.base.hashing import content_key
from lm_datamodule.base.storage import File, hash_file

T = TypeVar("T")
Mapper = Callable[[Callable[[File], Any], Sequence[File]], Iterable[Any]]

DRAFT = ".lm-datamodule.tmp"
"""How the name of an unfinished file ends. It shows that we wrote the file, and so may remove it."""

_UNKNOWN = (None, None, None)
_TICK_NS, _COARSE_TICK_NS = 20_000_000, 2 * 10**9  # file times move in ticks, which are coarse on some file systems


def read_json(path: Path) -> Any:
    """Return the file's value, or None if the file is missing or damaged."""
    try:
        return orjson.loads(path.read_bytes())
    except (OSError, ValueError):
        return None


def write_json(path: Path, value: Any, indent: bool = False) -> None:
    draft = path.with_name(f"{path.name}.{uuid.uuid4().hex}{DRAFT}")
    try:
        draft.write_bytes(orjson.dumps(value, option=orjson.OPT_INDENT_2 if indent else 0))
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


class Memo:
    """A folder of small JSON values by key. One that is missing or damaged is worked out again."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def get(self, key: Any) -> Any:
        note = read_json(self.folder / f"{content_key(key)}.json")
        is_whole = isinstance(note, list) and len(note) == 2 and note[0] == content_key(note[1])
        return note[1] if is_whole else None

    def put(self, key: Any, value: Any) -> None:
        with contextlib.suppress(OSError):  # a read-only cache still works
            self.folder.mkdir(parents=True, exist_ok=True)
            write_json(self.folder / f"{content_key(key)}.json", [content_key(value), value])

    def recall(self, key: Any, compute: Callable[[], T]) -> T:
        """Return the remembered value, or else compute and remember it."""
        value: T | None = self.get(key)
        if value is None:
            value = compute()
            self.put(key, value)
        return value

    def digests(
        self, files: Sequence[File], mapper: Mapper = map, compute: Callable[[File], str] | None = None
    ) -> list[str]:
        """Return each file's hash. `compute` may stand in for `hash_file`, if it gives the same."""
        return self.about(files, "content hash", compute or hash_file, mapper)

    def about(self, files: Sequence[File], topic: Any, compute: Callable[[File], T], mapper: Mapper = map) -> list[T]:
        """Return `compute(file)` for each file, remembered for as long as the file's size and stamp stay the same."""
        known: dict[str, dict[str, Any]] = {}  # the files of one folder are remembered together
        values: list[Any] = []
        stale: dict[int, File] = {}
        for number, file in enumerate(files):
            folder, name = _folder_and_name(file)
            if folder not in known:
                known[folder] = self.get([topic, folder]) or {}
            size, stamp, value = known[folder].get(name, _UNKNOWN)
            values.append(value)
            if not (stamp == file.stamp and size == file.size and file.has_sure_stamp):
                stale[number] = file

        stale_files = list(stale.values())
        are_trusted = _wait_for_stamps_to_settle(stale_files)
        compute_checked = functools.partial(_unless_changed, compute)
        fresh: dict[str, dict[str, Any]] = defaultdict(dict)
        for (number, file), is_trusted, value in zip(stale.items(), are_trusted, mapper(compute_checked, stale_files)):
            if value is None:  # the mapper may have read another node's copy, which says nothing about this one
                value = compute_checked(file)
            if value is None:
                raise file.changed()
            values[number] = value
            if is_trusted:
                folder, name = _folder_and_name(file)
                fresh[folder][name] = [file.size, file.stamp, value]
        for folder, added in fresh.items():
            self.put([topic, folder], known[folder] | added)
        return values


def _unless_changed(compute: Callable[[File], T], file: File) -> T | None:
    """Return `compute(file)`, or None if the file no longer has the size and stamp that it was listed with."""
    value, now = compute(file), file.now()
    return value if (now.size, now.stamp) == (file.size, file.stamp) else None


def _folder_and_name(file: File) -> tuple[str, str]:
    folder, _, name = file.key.rpartition("/" if file.remote else os.sep)
    return folder, name


def _wait_for_stamps_to_settle(files: Sequence[File]) -> list[bool]:
    """Wait for the clock tick of the latest change to end, and return whether each file's stamp can then be trusted.

    A second write in the same tick as the first would leave the same stamp.
    """
    change_times = [0 if file.remote else int(file.stamp.partition(":")[0]) for file in files]
    age = time.time_ns() - max(change_times, default=0)
    if 0 <= age < _TICK_NS:
        time.sleep((_TICK_NS - age) / 1e9)
    now = time.time_ns()

    def is_settled(change_time: int) -> bool:
        has_fine_ticks = change_time % 10**9 != 0
        return has_fine_ticks or now - change_time > _COARSE_TICK_NS

    return [file.has_sure_stamp and is_settled(change_time) for file, change_time in zip(files, change_times)]
