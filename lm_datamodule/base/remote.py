"""Requests to object stores and web servers, through fsspec. A fault that may pass is waited out."""

import contextlib
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar
from urllib.parse import quote, unquote

from lm_datamodule.base.background import Threads
from lm_datamodule.base.errors import ConfigError
from lm_datamodule.base.fast_s3 import Bucket, UnsupportedKey, bucket_of
from lm_datamodule.base.retries import login_advice, may_pass, retried
from lm_datamodule.base.urls import StorageOptions, describe_error, redact

T = TypeVar("T")
R = TypeVar("R")

_REQUESTS_AT_ONCE = 16
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "http": "http", "https": "http"}
_HUB_URL = re.compile(r"hf://(?!buckets/)((?:(dataset|space|model)s/)?([^/@]+/[^/@]+))(?:@((?:refs/\w+/)?[^/]+))?(.*)")

_hub_filesystems: dict[str, Any] = {}
_hub_commits: dict[tuple[str, str, str | None], str] = {}


def request(
    url: str,
    options: StorageOptions,
    call: Callable[[Any, str], T],
    patient: bool = True,
    fresh: bool = False,
    on_s3: Callable[[Bucket, str], T] | None = None,
) -> T:
    """Return `call(filesystem, path)`, with retries. With `fresh`, the call sees no listing that was cached before.

    `on_s3(bucket, key)` gives the same result for a bucket that obstore reads.
    """

    def attempt() -> T:
        if on_s3 is not None and (bucket_and_key := bucket_of(url, options)):
            # What obstore does not find may be a folder or an unusual key, which only s3fs can tell.
            with contextlib.suppress(FileNotFoundError, UnsupportedKey):
                return on_s3(*bucket_and_key)
        if hub_url := _HUB_URL.fullmatch(url):
            return call(*_at_one_commit(hub_url, options))
        filesystem, path = open_filesystem(url, options)
        if fresh:
            filesystem.invalidate_cache()
        return call(filesystem, path)

    return retried(attempt, url, options, patient)


def read_range(url: str, options: StorageOptions, start: int, stop: int) -> bytes:
    """Return the bytes from `start` up to `stop`, or the whole object if the server ignores ranges."""
    read_options: dict[str, Any] = {}
    if url.startswith("http"):  # a range of a compressed reply would count compressed bytes
        read_options["headers"] = {**(options or {}).get("headers", {}), "Accept-Encoding": "identity"}
    elif url.startswith("hf://"):  # it would read megabytes ahead
        read_options["cache_type"] = "none"

    def read(filesystem: Any, path: str) -> bytes:
        return filesystem.cat_file(path, start=start, end=stop, **read_options)  # type: ignore[no-any-return]

    return request(url, options, read, on_s3=lambda bucket, key: bucket.read(key, start, stop))


def info(url: str, options: StorageOptions, patient: bool) -> dict[str, Any]:
    return request(url, options, lambda filesystem, path: filesystem.info(path), patient, fresh=True, on_s3=Bucket.info)


def exists(url: str, options: StorageOptions) -> bool:
    def look(filesystem: Any, path: str) -> bool:
        try:
            return bool(filesystem.info(path))
        except OSError as error:  # fsspec's own exists() also says no to a passing fault
            if may_pass(error) or (url.startswith("hf://") and login_advice(error)):
                raise
            return False

    return request(url, options, look, fresh=True, on_s3=Bucket.has)


def in_threads(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Map a function that waits for a server over the items, several at a time."""
    first = list(map(function, items[:1]))  # alone, so that the others share its connection and what it finds out
    with Threads(_REQUESTS_AT_ONCE) as pool:
        return first + list(pool.map(function, items[1:]))


def open_filesystem(url: str, options: StorageOptions) -> tuple[Any, str]:
    import fsspec

    try:
        return fsspec.core.url_to_fs(url, **(options or {}))  # type: ignore[no-any-return]
    except ImportError as error:
        extra = _EXTRAS.get(url.partition("://")[0])
        problem = f'run pip install "lm-datamodule[{extra}]"' if extra else str(error)
    except Exception as error:
        problem = describe_error(error, url, options)
    raise ConfigError(f"{redact(url)} cannot be opened: {problem}")


def forget_commits() -> None:
    """Have the next request to each Hub repository look up its latest commit."""
    _hub_commits.clear()


def hub_folder(dataset: str, revision: str | None, options: StorageOptions) -> str:
    """Return the URL of a data set on the Hub, at the commit that the revision now stands for."""
    forget_commits()
    url = f"hf://datasets/{dataset}" + (f"@{quote(revision, safe='')}" if revision else "")
    return request(url, options, lambda _, path: f"hf://{path}", patient=False)


def _at_one_commit(url: re.Match[str], options: StorageOptions) -> tuple[Any, str]:
    """Return the Hub's filesystem, and the URL's path with its revision pinned to a commit.

    The Hub allows few API calls. A commit never changes, so one listing of it serves every later request.
    """
    folder, kind, repository, revision, rest = url.groups()
    settings = repr(options or {})
    if settings not in _hub_filesystems:  # fsspec would make one for each thread, each with its own listings
        _hub_filesystems[settings] = open_filesystem("hf://", options)[0]
    filesystem, key = _hub_filesystems[settings], (settings, folder, revision)
    is_commit = re.fullmatch("[0-9a-f]{40}", revision or "")
    commit = revision if is_commit else _hub_commits.get(key)
    if commit is None:
        from huggingface_hub import HfApi

        api = HfApi(filesystem.endpoint, filesystem.token)
        found = api.repo_info(repository, revision=revision and unquote(revision), repo_type=kind)
        commit = _hub_commits[key] = str(found.sha)
    return filesystem, f"{folder}@{commit}{rest}"
