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
_TICK_NS = 20_000_000  # file times move in ticks of up to about this; on some file systems, of 2 s


def read_json(path: Path) -> Any:
    """The value, or None if the file is missing or damaged."""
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
        value: T | None = self.get(key)
        if value is None:
            value = compute()
            self.put(key, value)
        return value

    def digests(
        self, files: Sequence[File], mapper: Mapper = map, compute: Callable[[File], str] | None = None
    ) -> list[str]:
        """`compute` may stand in for `hash_file`, if it gives the same."""
        return self.about(files, "content hash", compute or hash_file, mapper)

    def about(self, files: Sequence[File], topic: Any, compute: Callable[[File], T], mapper: Mapper = map) -> list[T]:
        """`compute(file)` for each file, remembered for as long as the file's size and stamp stay the same."""
        known: dict[str, dict[str, Any]] = {}
        values: list[Any] = []
        stale = []
        for number, file in enumerate(files):
            folder, _, name = _divided_key(file)
            if folder not in known:
                known[folder] = self.get([topic, folder]) or {}
            size, stamp, value = known[folder].get(name, _UNKNOWN)
            values.append(value)
            if not (stamp == file.stamp and size == file.size and file.has_sure_stamp):
                stale.append(number)
        settled = _wait_out_the_tick([files[i] for i in stale])
        fresh: dict[str, dict[str, Any]] = defaultdict(dict)
        checked = functools.partial(_unless_changed, compute)
        for i, keep, value in zip(stale, settled, mapper(checked, [files[i] for i in stale])):
            # Another node has its own copy of a local file, which says nothing for certain about this one.
            if value is None and (value := checked(files[i])) is None:
                raise files[i].changed()
            values[i] = value
            if keep:
                folder, _, name = _divided_key(files[i])
                fresh[folder][name] = [files[i].size, files[i].stamp, value]
        for folder, added in fresh.items():
            self.put([topic, folder], known[folder] | added)
        return values


def _unless_changed(compute: Callable[[File], T], file: File) -> T | None:
    """None if the result may be of other content than the file's stamp stands for."""
    value, now = compute(file), file.now()
    return value if (now.size, now.stamp) == (file.size, file.stamp) else None


def _divided_key(file: File) -> tuple[str, str, str]:
    """The files of one folder are remembered together."""
    return file.key.rpartition("/" if file.remote else os.sep)


def _wait_out_the_tick(files: Sequence[File]) -> list[bool]:
    """Which stamps can be trusted. A second write in the same clock tick as the first would leave the same stamp."""
    changed = [0 if file.remote else int(file.stamp.partition(":")[0]) for file in files]
    if 0 <= (age := time.time_ns() - max(changed, default=0)) < _TICK_NS:
        time.sleep((_TICK_NS - age) / 1e9)
    now = time.time_ns()
    return [file.has_sure_stamp and (at % 10**9 != 0 or now - at > 2 * 10**9) for file, at in zip(files, changed)]
