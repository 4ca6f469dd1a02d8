"""Lists the files that a file, folder, glob or URL stands for."""

import glob
import operator
import os
import re
import string
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from lm_datamodule.base import remote, storage, urls
from lm_datamodule.base.errors import DataError, printable
from lm_datamodule.base.fast_s3 import Bucket
from lm_datamodule.base.storage import File
from lm_datamodule.base.urls import StorageOptions
from lm_datamodule.reading.cards import CARD_NAMES
from lm_datamodule.reading.patterns import IsExcluded, glob_matcher, without_braces

_NUMBER = re.compile(r"([0-9]+)")
_HIDDEN_CARD = f"/{CARD_NAMES[1]}"  # the only hidden file that a remote listing keeps
_MAX_WEB_DEPTH = 32  # links on the server may lead in a circle


@dataclass
class Listing:
    """What one path gives."""

    option: str
    path: str
    """The path as the user gave it, without credentials."""
    folder: str | None = None
    """How the name of each file starts. None if the path is a single file."""
    files: list[File] = field(default_factory=list)
    excluded: list[str] = field(default_factory=list)
    """The files and whole folders that `exclude` has left out."""
    unreadable: list[str] = field(default_factory=list)
    """An error message for each file that was skipped."""
    cards: list[File] = field(default_factory=list)
    """The files of its card, where the path is a folder and no glob. `exclude` does not hide them."""
    is_data_set: bool = False
    """Whether a card has chosen these files. Then none is a marker, and a script does not make them a repository."""

    @property
    def label(self) -> str:
        return f"{self.option}={self.path!r}"

    def below(self, name: str) -> str:
        return name.removeprefix(self.folder or os.getcwd()).replace(os.sep, "/").lstrip("/")


def list_files(
    path: str, option: str, options: StorageOptions, cache: str, is_excluded: IsExcluded | None, skips: bool
) -> Listing:
    """List a path's files in natural order, without hidden ones. Nothing under `cache` is data.

    With `skips`, what cannot be read in a local folder is left out.
    """
    listing = Listing(option, urls.redact(path))

    def is_kept(name: str, is_folder: bool = False) -> bool:
        if is_excluded is None:
            return True
        ending = "/" if is_folder else ""
        if is_out := is_excluded(listing.below(name) + ending):
            listing.excluded.append(name + ending)
        return not is_out

    if urls.is_url(path) and not path.startswith("file://"):
        listing.folder, found = _list_remote(path, options)
        if listing.folder == listing.path.rstrip("/"):
            cards = (f"{listing.folder}/{name}" for name in CARD_NAMES)
            listing.cards = [file for card in cards for file in found if file.name == card]
        visible = (file for file in found if listing.folder is None or not file.name.endswith(_HIDDEN_CARD))
        files = [file for file in visible if is_kept(file.name)]
    else:
        path = os.path.abspath(os.path.expanduser(path.removeprefix("file://")))
        listing.folder, matches = _match_local(path)
        seen: set[str] = set()
        names = [name for match in matches for name in _walk(match, os.path.isdir(match), seen, is_kept)]
        if listing.folder is not None and not path.startswith(in_cache := cache + os.sep):
            names = [name for name in names if not name.startswith(in_cache)]
        files = _local_files(dict.fromkeys(names), listing, skips)
        cards = (os.path.join(path, name) for name in CARD_NAMES)
        listing.cards = [storage.local_file(card) for card in cards if os.path.isfile(card)]
    listing.files = _in_natural_order(files)
    if not files and not listing.excluded:
        raise DataError(f"{listing.label} gives no files (looked from {os.getcwd()}). Check the path.")
    return listing


def remote_matches(url: str, options: StorageOptions) -> list[File]:
    """Return the files that a remote glob matches, in natural order. There may be none."""
    if not storage.exists(_fixed_folder(url), options):
        return []
    return _in_natural_order([file for file in _list_remote(url, options)[1] if not file.name.endswith(_HIDDEN_CARD)])


def _local_files(names: Iterable[str], listing: Listing, skips: bool) -> list[File]:
    files = []
    for name in names:
        try:
            if not name.isascii() and name.encode(errors="replace").decode() != name:
                raise DataError(f"{printable(name)} has a name that is not UTF-8. Rename it.")
            files.append(storage.local_file(name))
        except DataError as error:
            if not (skips and listing.folder):
                raise DataError(f"{error} Or leave it out with exclude." if listing.folder else error) from None
            listing.unreadable.append(str(error))
    return files


def _in_natural_order(files: list[File]) -> list[File]:
    """Sort folder by folder, with numbers by value. Checkpoints depend on this order."""
    files = sorted(files, key=operator.attrgetter("name"))  # names with the same key, such as "01" and "1", stay so
    shared = os.path.commonprefix([file.name for file in files[:1] + files[-1:]]).rstrip(string.digits)
    # One split of all the names is quicker than one for each.
    parts = _NUMBER.split("\0".join([file.name[len(shared) :] for file in files]))
    parts[1::2] = [number.zfill(40) for number in parts[1::2]]
    keys = [name.replace("/", "\0") for name in "".join(parts).replace(os.sep, "/").split("\0")]
    return [files[number] for number in sorted(range(len(files)), key=keys.__getitem__)]


def _match_local(path: str) -> tuple[str | None, list[str]]:
    """Return the folder that a path or glob starts in, or None for a single file, and the paths that match."""
    if os.path.lexists(path) and not os.path.isdir(path):
        return None, [path]
    folder = path  # the part that exists is no pattern, whatever is in its name
    while not os.path.isdir(folder) and folder != os.path.dirname(folder):
        folder = os.path.dirname(folder)
    patterns = (glob.escape(folder) + pattern for pattern in without_braces(path[len(folder) :]))
    return folder, [match for pattern in patterns for match in glob.glob(pattern, recursive=True)]


def _walk(path: str, is_folder: bool, seen: set[str], is_kept: Callable[[str, bool], bool]) -> Iterator[str]:
    if not is_kept(path, is_folder):
        return
    if not is_folder:
        yield path
    elif (real := os.path.realpath(path)) not in seen:  # links may lead in a circle
        seen.add(real)
        try:
            are_folders = {entry.path: entry.is_dir() for entry in os.scandir(path) if entry.name[0] != "."}
        except OSError as error:
            raise DataError(f"{path} cannot be read: {error.strerror}. Fix that, or exclude it.") from None
        for name in sorted(are_folders):
            if are_folders[name]:
                yield from _walk(name, True, seen, is_kept)
            elif is_kept(name, False):
                yield name


def _list_remote(url: str, options: StorageOptions) -> tuple[str | None, list[File]]:
    """Return the folder that a URL or glob starts in, or None for a single file, and the files that match."""
    is_web = url.startswith(("http://", "https://"))
    pattern, mark, query = url.partition("?") if is_web else (url, "", "")
    choices = [choice + mark + query for choice in without_braces(pattern)]
    found = [(_list_web if is_web else _list_storage)(choice, options) for choice in choices]
    if len(found) == 1 and isinstance(found[0], File):
        return None, [found[0]]
    files = {file.location: file for match in found for file in ([match] if isinstance(match, File) else match)}
    is_pattern = glob.has_magic(pattern) or len(choices) > 1
    return urls.redact(_fixed_folder(pattern) if is_pattern else pattern.rstrip("/")), list(files.values())


def _list_web(url: str, options: StorageOptions) -> File | list[File]:
    is_file = "*" not in url.partition("?")[0] and not url.endswith("/")
    return storage.stat(url, options) if is_file else _web_files(url, options)


def _web_files(url: str, options: StorageOptions) -> list[File]:
    """List a web folder or glob by following the links of the server's index pages.

    fsspec's walk would pass over a folder that it fails to list.
    """
    folder = re.sub(r"(://[^/]*(/[^/*\[]*)*)/.*", r"\1/", url, count=1)
    pattern = url.removeprefix(folder) or "**"
    matches = glob_matcher(pattern)

    def walk(folder: str, below: str, depth: int) -> Iterator[File]:
        for name in _names_in_web_folder(folder, options):
            path = below + unquote(name)
            if not name.endswith("/") and matches(path):
                info = remote.info(folder + name, options, patient=False)
                if not str(info.get("url")).endswith("/"):  # or else it led to a folder's index page
                    yield storage.remote_file(folder + name, info, options)
                    continue
                name, path = name + "/", path + "/"
            if name.endswith("/") and depth:
                yield from walk(folder + name, path, depth - 1)

    return list(walk(folder, "", _MAX_WEB_DEPTH if "**" in pattern else pattern.count("/")))


def _names_in_web_folder(folder: str, options: StorageOptions) -> list[str]:
    """Return the entries that are not hidden. An index page also links to its parent and to other sortings."""
    links = remote.request(folder, options, lambda web, path: web.ls(path, detail=False), patient=False, fresh=True)
    names = (link.removeprefix(folder).removeprefix("./") for link in links if link.startswith(folder))
    return sorted({name for name in names if name in CARD_NAMES or re.fullmatch(r"(?!mailto:)[^./?#][^/?#]*/?", name)})


def _list_storage(url: str, options: StorageOptions) -> File | list[File]:
    def listing(filesystem: Any, path: str) -> tuple[str, dict[str, Any] | None]:
        if glob.has_magic(path):
            return _fixed_folder(path), filesystem.glob(path, detail=True)
        is_file = filesystem.info(path)["type"] == "file"
        return path.rstrip("/"), None if is_file else filesystem.find(path, detail=True)

    root, found = remote.request(url, options, listing, patient=False, fresh=True, on_s3=_list_bucket)
    if found is None:
        return storage.stat(url, options)
    base = _fixed_folder(url) if glob.has_magic(url) else url.rstrip("/")
    files = []
    for path, info in found.items():
        relative = path.removeprefix(root)
        if info["type"] == "file" and "/." not in relative.removesuffix(_HIDDEN_CARD) and not path.endswith("/"):
            is_complete = any(info.get(key) for key in ("ETag", "etag", "blob_id"))
            location = base + relative
            files.append(
                storage.remote_file(location, info, options) if is_complete else storage.stat(location, options)
            )
    return files


def _list_bucket(bucket: Bucket, key: str) -> tuple[str, dict[str, Any] | None]:
    """List as fsspec would: return the folder, and its files by path or None for a single file."""
    if not glob.has_magic(key):
        folder = key.rstrip("/")
        if folder == key != "" and bucket.has(key):
            return key, None
        found = bucket.find(folder)
    else:
        folder, matches = _fixed_folder(key), glob_matcher(key)
        is_recursive = "**" in key or "/" in key[len(folder) + 1 :]
        found = {path: info for path, info in bucket.find(folder, is_recursive).items() if matches(path)}
    # An empty object may only mark a folder, which obstore does not say. It holds no data either way.
    if not (files := {f"/{path}": info for path, info in found.items() if info["size"]}):
        raise FileNotFoundError(key)
    return f"/{folder}".rstrip("/"), files


def _fixed_folder(pattern: str) -> str:
    return re.split(r"[*?\[{]", pattern)[0].rpartition("/")[0]
