"""The files under a web folder, found by following the links of the server's index pages."""

import re
from collections.abc import Iterator
from urllib.parse import unquote

from lm_datamodule.base import remote, storage
from lm_datamodule.base.storage import File
from lm_datamodule.base.urls import StorageOptions
from lm_datamodule.reading.patterns import glob_matcher

_DEEPEST = 32  # links on the server may lead in a circle


def web_files(url: str, options: StorageOptions) -> list[File]:
    """`url` ends in "/" or is a glob. fsspec's own walk would pass over a folder that it fails to list."""
    folder = re.sub(r"(://[^/]*(/[^/*\[]*)*)/.*", r"\1/", url, count=1)
    pattern = url.removeprefix(folder) or "**"
    matches = glob_matcher(pattern)

    def walk(folder: str, below: str, depth: int) -> Iterator[File]:
        for name in _names(folder, options):
            path = below + unquote(name)
            if not name.endswith("/") and matches(path):
                info = remote.info(folder + name, options, patient=False)
                if not str(info.get("url")).endswith("/"):  # or else it led to a folder's index page
                    yield storage.remote_file(folder + name, info, options)
                    continue
                name, path = name + "/", path + "/"
            if name.endswith("/") and depth:
                yield from walk(folder + name, path, depth - 1)

    return list(walk(folder, "", _DEEPEST if "**" in pattern else pattern.count("/")))


def _names(folder: str, options: StorageOptions) -> list[str]:
    """Of the folder's own entries that are not hidden. An index page also links to its parent and to other sortings."""
    links = remote.request(folder, options, lambda web, path: web.ls(path, detail=False), patient=False, fresh=True)
    names = (link.removeprefix(folder).removeprefix("./") for link in links if link.startswith(folder))
    return sorted({name for name in names if re.fullmatch(r"(?!mailto:)[^./?#][^/?#]*/?", name)})
