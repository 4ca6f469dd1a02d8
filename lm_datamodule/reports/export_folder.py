"""The folder or URL that an export is written to. An earlier export there is replaced, and nothing else is touched."""

import contextlib
import fnmatch
import os
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import xxhash

from lm_datamodule.base import remote, urls
from lm_datamodule.base.errors import ConfigError
from lm_datamodule.base.retries import retried
from lm_datamodule.base.storage import REQUEST_BYTES
from lm_datamodule.base.urls import StorageOptions

T = TypeVar("T")

CONFIG = "data.yaml"
# The config ends with these comments, which show what the export wrote.
_HEADING = "# An export with overwrite replaces these files, if they are still as they were written:\n"
_ENTRY = re.compile(r"^# (\S+) ([0-9a-f]{16})$", re.MULTILINE)


class ExportFolder:
    """Writes the files to a hidden folder first, so that an earlier export stays whole until the new one is."""

    def __init__(self, location: str, options: StorageOptions) -> None:
        location = location.removeprefix("file://")
        self.is_remote, self._options = urls.is_url(location), options
        self._location = location.rstrip("/") if self.is_remote else os.path.abspath(os.path.expanduser(location))
        self.name = urls.redact(self._location)
        self._filesystem, self._path = remote.open_filesystem(self._location, options)
        self._draft = f".export-{uuid.uuid4().hex}"
        self._written: dict[str, str] = {}
        """The hash of each new file."""

    def replaceable(self, patterns: Sequence[str], overwrite: bool) -> list[str]:
        """Return the files of an earlier export. Raise if any other file is in the way, or would be read as ours."""
        names = self._with_retries(self._list_names)
        earlier = self._with_retries(lambda: self._earlier_export(names))
        for name in names:
            if name not in earlier and any(fnmatch.fnmatchcase(name, pattern) for pattern in [CONFIG, *patterns]):
                raise ConfigError(
                    f"{self.name}/{name} exists, and is not known to be an export's own file as it was written. "
                    "Move or delete it yourself, or export to another folder."
                )
        if earlier and not overwrite:
            raise ConfigError(f"{self.name}/{CONFIG} exists. Export to another folder, or ask to overwrite.")
        return earlier

    @contextlib.contextmanager
    def drafting(self) -> Iterator[None]:
        """Make the hidden folder, and afterwards remove it with whatever was not published."""
        draft = f"{self._path}/{self._draft}"
        self._with_retries(lambda: self._filesystem.makedirs(draft, exist_ok=True))
        try:
            yield
        finally:
            for name in self._written:
                with contextlib.suppress(OSError):
                    self._filesystem.rm_file(f"{draft}/{name}")
            with contextlib.suppress(OSError, ValueError):  # an object store has no folders
                self._filesystem.rmdir(draft)

    def write(self, name: str, content: Callable[[], Iterable[bytes]]) -> None:
        def attempt() -> str:
            digest = xxhash.xxh3_64()
            with self._filesystem.open(f"{self._path}/{self._draft}/{name}", "wb") as file:
                for buffer in content():
                    file.write(buffer)
                    digest.update(buffer)
            return digest.hexdigest()

        self._written[name] = ""  # so that it is cleared away even if it is never finished
        self._written[name] = self._with_retries(attempt)

    def publish(self, config: str, earlier: list[str]) -> list[str]:
        """Add the config, and put the new files in place of the earlier ones. Return their paths."""
        config += _HEADING + "".join(f"# {name} {digest}\n" for name, digest in self._written.items())
        self.write(CONFIG, lambda: [f"{config}# {CONFIG} {_hash([config.encode()])}\n".encode()])
        # Only a config shows which shards are an export's, so it is removed last and put in place first.
        for name in sorted(earlier, key=lambda name: name == CONFIG):
            self._with_retries(self._filesystem.rm_file, f"{self._path}/{name}")
        move = self._filesystem.cp_file if self.is_remote else os.replace
        for name in reversed(self._written):
            self._with_retries(move, f"{self._path}/{self._draft}/{name}", f"{self._path}/{name}")
        return [f"{self.name}/{name}" for name in sorted(self._written)]

    def _list_names(self) -> list[str]:
        self._filesystem.invalidate_cache()
        with contextlib.suppress(FileNotFoundError):
            return [path.rstrip("/").rpartition("/")[2] for path in self._filesystem.ls(self._path, detail=False)]
        return []

    def _earlier_export(self, names: list[str]) -> list[str]:
        """Return the names that the folder's config lists, and whose files still have the hash that it gives."""
        if CONFIG not in names:
            return []
        config = self._filesystem.cat_file(f"{self._path}/{CONFIG}").decode(errors="replace")
        listed = dict(_ENTRY.findall(config))

        def hash_now(name: str) -> str:
            if name == CONFIG:  # its last line holds the hash of the rest
                return _hash([config.removesuffix(f"# {CONFIG} {listed[CONFIG]}\n").encode()])
            with self._filesystem.open(f"{self._path}/{name}", "rb") as file:
                return _hash(iter(lambda: file.read(REQUEST_BYTES), b""))

        return [name for name in names if name in listed and listed[name] == hash_now(name)]

    def _with_retries(self, function: Callable[..., T], *arguments: Any) -> T:
        return retried(lambda: function(*arguments), self._location, self._options, verb="written to")


def _hash(buffers: Iterable[bytes]) -> str:
    digest = xxhash.xxh3_64()
    for buffer in buffers:
        digest.update(buffer)
    return digest.hexdigest()
