"""Which faults of a network or a server may pass, and waiting for them to."""

import errno
import logging
import os
import re
import socket
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from lm_datamodule.base.background import is_exiting
from lm_datamodule.base.errors import ConfigError, DataError, printable
from lm_datamodule.base.urls import StorageOptions, describe_error, is_url, redact

T = TypeVar("T")
_LISTING_SECONDS = 10.0

# Each client library has its own classes for a failed connection, and they share nothing but such words.
_NETWORK_FAULT = re.compile("Connect|Timeout|Payload|Incomplete|Transport|Protocol|Streaming|HTTPClientError")

_LASTING_FAULT = re.compile("Certificate|CertVerification|Credential|Offline|Unsupported")

_NETWORK_ERRNOS = (errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH)

_log = logging.getLogger("lm_datamodule")


class Unreachable(DataError):
    """A fault that might have passed has not."""


def retried(attempt: Callable[[], T], url: str, options: StorageOptions, patient: bool = True, verb: str = "read") -> T:
    seconds = float(os.environ.get("LM_DATAMODULE_RETRY_SECONDS", 300))
    seconds = seconds if patient else min(seconds, _LISTING_SECONDS)
    deadline, pause = time.monotonic() + seconds, 0.0
    while True:
        try:
            return attempt()
        except (ConfigError, DataError):
            raise
        except Exception as error:
            problem = f"{redact(url)} cannot be {verb} ({describe_error(error, url, options)})."
            kind = Unreachable if may_pass(error) else DataError
            if kind is DataError or is_exiting.is_set() or time.monotonic() + pause > deadline:
                break
        if not pause:
            _log.warning("%s Trying again for up to %g seconds.", printable(problem), seconds)
        time.sleep(pause := min(2 * pause or 0.1, 5.0))
    # Raised out here, so that no traceback carries the library's own text, which may quote a signed URL.
    fix = "Check the URL, the network and storage_options." if is_url(url) else "Check the path and the free space."
    raise kind(f"{problem} {fix}")


def may_pass(error: BaseException) -> bool:
    """Only a network fault or a busy server may. Libraries wrap those in other errors, so this looks at the causes."""
    if (status := status_of(error)) is not None:
        return status in (408, 429) or status >= 500 or "RequestTimeout" in str(error.__cause__)  # S3 sends it as 400
    kinds = " ".join(kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__)
    is_unreachable = any(
        isinstance(cause, socket.gaierror) or getattr(cause, "errno", None) in _NETWORK_ERRNOS
        for cause in _causes(error)
    )
    return (is_unreachable or bool(_NETWORK_FAULT.search(kinds))) and not _LASTING_FAULT.search(kinds)


def status_of(error: BaseException) -> int | None:
    """The failed HTTP status behind an error, wherever aiohttp, gcsfs, the Hub's client or botocore keeps it."""
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        of_botocore = response.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(response, dict) else None
        status = of_botocore or getattr(response, "status_code", None) or getattr(cause, "status", None)
        if isinstance(status := status or getattr(cause, "code", None), int) and 400 <= status < 600:
            return status
    return None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
