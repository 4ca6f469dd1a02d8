"""Files, folders, globs and URLs to a list of files."""

import glob
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from lm_datamodule.base import remote, storage, urls
from lm_datamodule.base.errors import ConfigError, DataError
from lm_datamodule.base.storage import File
from lm_datamodule.reading.web_folders import web_files

_SPLIT_WORDS = {"train": "train", "training": "train", "test": "test"}
_SPLIT_WORDS |= dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "val")

_NUMBER = re.compile(r"[0-9]+")

Select = Callable[[list[File]], list[File]]


def find_files(
    paths: str | Sequence[str], option: str, options: Mapping[str, Any] | None, cache: str, select: Select = list
) -> list[File]:
    """`select` sees what a folder or glob gave, and returns the files to use. Nothing under `cache` is data."""
    files = []
    remote.forget_commits()
    for path in [paths] if isinstance(paths, str) else paths:
        found = _remote(path, options) if urls.is_url(path) and not path.startswith("file://") else _local(path)
        if isinstance(found, File):
            files.append(found)
            continue
        if not os.path.abspath(path).startswith(cache + os.sep):
            found = [file for file in found if not file.location.startswith(cache + os.sep)]
        found = select(sorted(found, key=lambda file: _natural(file.name)))
        if not found:
            raise DataError(
                f"{option}={urls.redact(path)!r} gives no files (looked from {os.getcwd()}). Check the path."
            )
        if isinstance(paths, str):
            _refuse_split_layout(found, option, urls.redact(path))
        files += found
    return files


def refuse_shared_files(splits: Mapping[str, Sequence[File]]) -> None:
    seen: dict[str, str] = {}
    for option, files in splits.items() if len(splits) > 1 else ():
        for file in files:
            other = seen.setdefault(file.key if file.remote else os.path.realpath(file.location), option)
            if other != option:
                raise ConfigError(f"{file.name} is in both {other} and {option}. Narrow one of them to leave it out.")


def _natural(name: str) -> tuple[str, str]:
    """Numbers compare by value, and folder by folder. Checkpoints imply this order."""
    return _NUMBER.sub(lambda number: number[0].zfill(40), name).replace(os.sep, "/").replace("/", "\0"), name


def _local(path: str) -> File | list[File]:
    path = os.path.abspath(os.path.expanduser(path.removeprefix("file://")))
    if os.path.lexists(path) and not os.path.isdir(path):
        return storage.stat(path)
    folder = path  # the part that exists is no pattern, whatever is in its name
    while not os.path.isdir(folder) and folder != os.path.dirname(folder):
        folder = os.path.dirname(folder)
    matches = glob.glob(glob.escape(folder) + path[len(folder) :], recursive=True)
    seen: set[str] = set()
    return [storage.stat(name) for name in dict.fromkeys(name for match in matches for name in _walk(match, seen))]


def _walk(path: str, seen: set[str]) -> Iterator[str]:
    if not os.path.isdir(path):
        yield path
    elif (real := os.path.realpath(path)) not in seen:  # links may lead in a circle
        seen.add(real)
        try:
            names = sorted(os.listdir(path))
        except OSError as error:
            raise DataError(f"{path} cannot be read: {error.strerror}.") from None
        for name in names:
            if not name.startswith("."):
                yield from _walk(os.path.join(path, name), seen)


def _remote(url: str, options: Mapping[str, Any] | None) -> File | list[File]:
    if url.startswith(("http://", "https://")):
        is_file = "*" not in url.partition("?")[0] and not url.endswith("/")
        return storage.stat(url, options) if is_file else web_files(url, options)

    def listing(filesystem: Any, path: str) -> tuple[str, dict[str, Any] | None]:
        if glob.has_magic(path):
            return _fixed_folder(path), filesystem.glob(path, detail=True)
        is_file = filesystem.info(path)["type"] == "file"
        return path.rstrip("/"), None if is_file else filesystem.find(path, detail=True)

    root, found = remote.request(url, options, listing, patient=False, fresh=True)
    if found is None:
        return storage.stat(url, options)
    base = _fixed_folder(url) if glob.has_magic(url) else url.rstrip("/")
    files = []
    for path, info in found.items():
        relative = path.removeprefix(root)
        if info["type"] == "file" and "/." not in relative and not path.endswith("/"):
            is_complete = any(info.get(key) for key in ("ETag", "etag", "blob_id"))
            location = base + relative
            files.append(
                storage.remote_file(location, info, options) if is_complete else storage.stat(location, options)
            )
    return files


def _fixed_folder(pattern: str) -> str:
    return re.split(r"[*?\[]", pattern)[0].rpartition("/")[0]


def _refuse_split_layout(files: Sequence[File], option: str, path: str) -> None:
    names = [file.name.replace(os.sep, "/") for file in files]
    root = os.path.commonprefix(names).rpartition("/")[0]
    members: dict[str, list[str]] = {}
    for name in names:
        words = re.findall(r"[a-z]+", name[len(root) :].lower())
        # The last word decides, as in "train_set/test.txt".
        if split := next((_SPLIT_WORDS[word] for word in reversed(words) if word in _SPLIT_WORDS), None):
            members.setdefault(split, []).append(name)
    if "train" in members and len(members) > 1 and 2 * sum(map(len, members.values())) > len(files):
        options = {"train": "path", "val": "val_path", "test": "test_path"}
        fix = ", ".join(f"{name}={_pattern(members[split])!r}" for split, name in options.items() if split in members)
        raise ConfigError(
            f"{option}={path!r} holds files of several splits, which would all be used as one. Write {fix}. "
            "To use them all, put the path in a list."
        )


def _pattern(names: list[str]) -> str:
    if len(names) == 1:
        return names[0]
    return os.path.commonprefix(names).rstrip("0123456789") + "*"
