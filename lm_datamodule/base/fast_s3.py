"""Reading from S3 with obstore, which takes a fraction of the processor time that s3fs does.

It has only the few calls that reading needs. s3fs still has the last word: `remote.request` turns to it for options
that are not understood here, and after any fault.
"""

import datetime
import functools
import os
import threading
from collections.abc import Mapping
from typing import Any

from lm_datamodule.base.urls import StorageOptions

_NAMES = {
    "key": "access_key_id",
    "username": "access_key_id",
    "aws_access_key_id": "access_key_id",
    "secret": "secret_access_key",
    "password": "secret_access_key",
    "aws_secret_access_key": "secret_access_key",
    "token": "token",
    "aws_session_token": "token",
    **{name: name for name in ("endpoint_url", "region_name", "anon", "profile")},
}
_CREDENTIALS_LAST = datetime.timedelta(minutes=10)  # botocore renews those that expire a quarter of an hour early

_buckets: dict[tuple[str, str], "Bucket | None"] = {}
_lock = threading.Lock()
_process: int | None = None
"""The one that started obstore's threads. They do not survive a fork."""


class Bucket:
    """One bucket with one set of options."""

    def __init__(self, store: Any) -> None:
        self._store = store
        self.has_worked = self.is_given_up = False

    def read(self, key: str, start: int, stop: int) -> bytes:
        return self._store.get_range(key, start=start, end=stop).to_bytes()  # type: ignore[no-any-return]

    def info(self, key: str) -> dict[str, Any]:
        return _as_in_fsspec(self._store.head(key))

    def has(self, key: str) -> bool:
        try:
            return bool(self._store.head(key))
        except FileNotFoundError:
            return False

    def find(self, folder: str, is_recursive: bool = True) -> dict[str, dict[str, Any]]:
        """The objects in a folder, by key."""
        found = (
            self._store.list(folder).collect() if is_recursive else self._store.list_with_delimiter(folder)["objects"]
        )
        return {own["path"]: _as_in_fsspec(own) for own in found}


def bucket_of(url: str, options: StorageOptions) -> tuple[Bucket, str] | None:
    """With the object's key. None where s3fs has to do it."""
    global _process
    name, _, key = url.removeprefix("s3://").partition("/")
    if not url.startswith("s3://") or "?" in url or _process not in (None, os.getpid()):
        return None
    with _lock:
        _process = os.getpid()
        settings = repr([options, [item for item in os.environ.items() if item[0].startswith(("AWS_", "FSSPEC_"))]])
        if (name, settings) not in _buckets:
            _buckets[name, settings] = _opened(name, options or {})
    bucket = _buckets[name, settings]
    return None if bucket is None or bucket.is_given_up else (bucket, key)


def _opened(name: str, options: Mapping[str, Any]) -> Bucket | None:
    import fsspec.config

    options = {**fsspec.config.conf.get("s3", {}), **options}
    given = {**options, **(options.get("client_kwargs") or {})}
    given = {option: value for option, value in given.items() if option != "client_kwargs" and value is not None}
    if not given.keys() <= _NAMES.keys():
        return None
    try:
        return Bucket(_store(name, {_NAMES[option]: value for option, value in given.items()}))
    except Exception:  # obstore is missing, or botocore objects to the settings, as it will to s3fs
        return None


def _store(bucket: str, settings: Mapping[str, Any]) -> Any:
    """Whatever the options leave open is looked up by botocore, as it is for s3fs."""
    import botocore.configprovider
    import botocore.session
    from obstore.store import S3Store

    session = botocore.session.Session(profile=settings.get("profile"))
    configured = botocore.configprovider.ConfiguredEndpointProvider(
        session.full_config, session.get_scoped_config(), "s3"
    )
    endpoint = settings.get("endpoint_url") or configured.provide()
    config: Any = {"region": settings.get("region_name") or session.get_config_variable("region") or "us-east-1"}
    config |= {"endpoint": endpoint} if endpoint else {}
    if "access_key_id" in settings:
        session.set_credentials(settings["access_key_id"], settings["secret_access_key"], settings.get("token"))
    provider = None if settings.get("anon") else functools.partial(_credentials, session.get_credentials())
    return S3Store(
        bucket,
        config=config | {"skip_signature": provider is None},
        client_options={"allow_http": True, "timeout": datetime.timedelta(minutes=2)},
        retry_config={"max_retries": 0},
        credential_provider=provider,
    )


def _credentials(renewing: Any) -> Any:
    now = renewing.get_frozen_credentials()
    expiry = datetime.datetime.now(datetime.UTC) + _CREDENTIALS_LAST
    return {
        "access_key_id": now.access_key,
        "secret_access_key": now.secret_key,
        "token": now.token,
        "expires_at": expiry,
    }


def _as_in_fsspec(meta: Mapping[str, Any]) -> dict[str, Any]:
    return {"type": "file", "size": meta["size"], "ETag": meta["e_tag"]}
