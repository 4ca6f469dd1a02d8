"""Reading from S3 with obstore, which takes a fraction of the processor time that s3fs does.

Each bucket gets one of the two clients when it is first used, and keeps it. It gets obstore if this module understands
the options, and S3 accepts a first request. So s3fs reads a bucket in another region, which obstore cannot find.
"""

import contextlib
import datetime
import os
import re
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from lm_datamodule.base.after_fork import after_fork
from lm_datamodule.base.retries import may_pass
from lm_datamodule.base.urls import StorageOptions

_SETTING_OF_OPTION = {
    **dict.fromkeys(["key", "username", "aws_access_key_id"], "key"),
    **dict.fromkeys(["secret", "password", "aws_secret_access_key"], "secret"),
    **dict.fromkeys(["token", "aws_session_token"], "token"),
    **{name: name for name in ("endpoint_url", "region_name", "anon", "profile")},
}
_CREDENTIALS_LAST = datetime.timedelta(minutes=10)  # botocore renews those that expire a quarter of an hour early


class UnsupportedKey(ValueError):
    """obstore cannot address a key that S3 allows, such as "a//b"."""


class StatusError(OSError):
    """S3 answered with a failed HTTP status."""

    def __init__(self, status: int, code: str) -> None:
        super().__init__(f"S3 answered {status} {code}".rstrip())
        self.status = status


class Bucket:
    """One bucket with one set of options. botocore looks up whatever the options leave open, as it does for s3fs."""

    def __init__(self, name: str, settings: Mapping[str, Any]) -> None:
        import botocore.configprovider
        import botocore.session
        from obstore.store import S3Store

        session = botocore.session.Session(profile=settings.get("profile"))
        if "key" in settings:
            session.set_credentials(settings["key"], settings["secret"], settings.get("token"))
        self._is_anonymous = bool(settings.get("anon"))
        self._credentials = None if self._is_anonymous else session.get_credentials()
        region = settings.get("region_name") or session.get_config_variable("region") or "us-east-1"
        config: Any = {"region": region, "skip_signature": self._is_anonymous}
        configured = botocore.configprovider.ConfiguredEndpointProvider(
            session.full_config, session.get_scoped_config(), "s3"
        )
        if endpoint := settings.get("endpoint_url") or configured.provide():
            config["endpoint"] = endpoint
        self._store = S3Store(
            name,
            config=config,
            client_options={"allow_http": True, "timeout": datetime.timedelta(minutes=2)},
            retry_config={"max_retries": 0},
            credential_provider=None if self._is_anonymous else self._current_credentials,
        )

    def read(self, key: str, start: int, stop: int) -> bytes:
        with self._request():
            return self._store.get_range(key, start=start, end=stop).to_bytes()

    def info(self, key: str) -> dict[str, Any]:
        with self._request():
            return _as_in_fsspec(self._store.head(key))

    def has(self, key: str) -> bool:
        try:
            return bool(self.info(key))
        except FileNotFoundError:
            return False

    def find(self, folder: str, is_recursive: bool = True) -> dict[str, dict[str, Any]]:
        """Return the objects in a folder, by key."""
        store = self._store
        with self._request():
            objects = store.list(folder).collect() if is_recursive else store.list_with_delimiter(folder)["objects"]
        return {meta["path"]: _as_in_fsspec(meta) for meta in objects}

    def _current_credentials(self) -> Any:
        if self._credentials is None:
            raise PermissionError("No credentials were found.")
        current = self._credentials.get_frozen_credentials()
        return {
            "access_key_id": current.access_key,
            "secret_access_key": current.secret_key,
            "token": current.token,
            "expires_at": datetime.datetime.now(datetime.UTC) + _CREDENTIALS_LAST,
        }

    @contextlib.contextmanager
    def _request(self) -> Iterator[None]:
        """Raise faults as errors that `may_pass` can judge, since obstore gives their causes only as text."""
        if not self._is_anonymous:
            self._current_credentials()  # renewed out here, a failure keeps botocore's class
        try:
            yield
        except FileNotFoundError:
            raise
        except Exception as error:
            raise _translated(str(error)) from None


def _translated(text: str) -> Exception:
    """Return the error that obstore's text describes. The body of a reply is left out, as it may quote a token."""
    if status := re.search(r"status code: (\d{3})", text):
        code = re.search(r"<Code>(\w+)</Code>", text)
        return StatusError(int(status[1]), code[1] if code else "")
    summary = text.partition("\n")[0]
    if re.search("Could not parse path|InvalidPath", text):
        return UnsupportedKey(summary)
    is_network_fault = "HttpError" in text and "Certificate" not in text
    return ConnectionError(summary) if is_network_fault else OSError(summary)


def _as_in_fsspec(meta: Mapping[str, Any]) -> dict[str, Any]:
    return {"type": "file", "size": meta["size"], "ETag": meta["e_tag"]}


class _Buckets:
    """The client that was chosen for each bucket and set of options."""

    def __init__(self) -> None:
        self._chosen: dict[tuple[str, str], Bucket | None] = {}
        self._lock = threading.Lock()
        self._is_inherited = False

    def get(self, url: str, options: StorageOptions) -> tuple[Bucket, str] | None:
        """Return the URL's bucket and key, or None where fsspec has to read the URL."""
        if not url.startswith("s3://") or "?" in url or self._is_inherited:
            return None
        after_fork(self, _Buckets._leave_all_to_s3fs)
        name, _, key = url.removeprefix("s3://").partition("/")
        environment = [item for item in os.environ.items() if item[0].startswith(("AWS_", "FSSPEC_"))]
        choice = name, repr([options, environment])
        with self._lock:
            if choice not in self._chosen:
                self._chosen[choice] = _open_with_obstore(name, key, options or {})
        bucket = self._chosen[choice]
        return None if bucket is None else (bucket, key)

    def _leave_all_to_s3fs(self) -> None:
        """obstore starts its threads once, and they do not survive a fork."""
        self._is_inherited = True


bucket_of = _Buckets().get


def _open_with_obstore(name: str, key: str, options: Mapping[str, Any]) -> Bucket | None:
    """Return None if the bucket needs s3fs. A fault that may pass is raised, since it says nothing about that."""
    import fsspec.config

    given = {**fsspec.config.conf.get("s3", {}), **options}
    given |= given.pop("client_kwargs", None) or {}
    given = {option: value for option, value in given.items() if value is not None}
    if not given.keys() <= _SETTING_OF_OPTION.keys():
        return None
    try:
        bucket = Bucket(name, {_SETTING_OF_OPTION[option]: value for option, value in given.items()})
        bucket.has(key or "any-key")  # only a reply can show that the bucket is in another region
    except Exception as error:
        if may_pass(error):
            raise
        return None
    return bucket
