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
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0

# Each client library has its own classes for a failed connection, and they share nothing but such words.
_NETWORK_FAULT = re.compile("Connect|Timeout|Payload|Incomplete|Transport|Protocol|Streaming|HTTPClientError")
_LASTING_FAULT = re.compile("Certificate|CertVerification|Credential|Offline|Unsupported")
_NETWORK_ERRNOS = (errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH)

_log = logging.getLogger("lm_datamodule")


class Unreachable(DataError):
    """A fault of the network or the server lasted through all retries."""


def retried(attempt: Callable[[], T], url: str, options: StorageOptions, patient: bool = True, verb: str = "read") -> T:
    """Return `attempt()`, trying again after each fault that may pass.

    Without `patient` it soon gives up, as the URL may be wrong, unless the server says when to come back.
    """
    longest = float(os.environ.get("LM_DATAMODULE_RETRY_SECONDS", 300))
    patience = longest if patient else min(longest, _LISTING_SECONDS)
    start, pause = time.monotonic(), 0.0
    while True:
        try:
            return attempt()
        except (ConfigError, DataError):
            raise
        except Exception as error:
            problem = f"{redact(url)} cannot be {verb} ({describe_error(error, url, options)})."
            is_passing, asked_pause, advice = may_pass(error), _asked_pause(error), _advice(error, url)
        if asked_pause is not None and longest:  # the window of the Hub's quota is as long as the default patience
            patience = longest + _LISTING_SECONDS
        is_first_fault = pause == 0
        backoff = _FIRST_PAUSE if is_first_fault else min(2 * pause, _LONGEST_PAUSE)
        pause = max(backoff, asked_pause or 0)
        if not is_passing or time.monotonic() + pause > start + patience:
            break
        if asked_pause:
            _log.warning("%s Trying again in %g seconds, as the server asks.", printable(problem), pause)
        elif is_first_fault:
            _log.warning("%s Trying again for up to %g seconds.", printable(problem), patience)
        if is_exiting.wait(pause):
            break
    # Raised out here, so that no traceback carries the library's own text, which may quote a signed URL.
    raise (Unreachable if is_passing else DataError)(f"{problem} {advice}")


def _advice(error: BaseException, url: str) -> str:
    if url.startswith("hf://") and (advice := login_advice(error)):
        return advice
    return "Check the URL, the network and storage_options." if is_url(url) else "Check the path and the free space."


def may_pass(error: BaseException) -> bool:
    """Return whether this is a network fault or a busy server. Libraries wrap those, so the causes count too."""
    kinds = " ".join(kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__)
    if "HttpProcessingError" in kinds:  # aiohttp gives a reply that is cut short or garbled a 400 of its own
        return True
    if "CredentialRetrievalError" in kinds:  # only its text has the status that a container's service gave
        return "container-role" in str(error) and not re.search(r"response \(?4(?!08|29)", str(error))
    if (status := status_of(error)) is not None:
        is_s3_timeout = "RequestTimeout" in str(error.__cause__ or error)  # S3 sends it as 400
        return status in (408, 429) or status >= 500 or is_s3_timeout
    is_unreachable = any(
        isinstance(cause, socket.gaierror) or getattr(cause, "errno", None) in _NETWORK_ERRNOS
        for cause in _causes(error)
    )
    return (is_unreachable or bool(_NETWORK_FAULT.search(kinds))) and not _LASTING_FAULT.search(kinds)


def login_advice(error: BaseException) -> str | None:
    """Return how to log in, if this error from the Hub may be for want of access."""
    is_refused = status_of(error) in (401, 403) or any("gated" in str(cause).lower() for cause in _causes(error))
    advice = "If it is gated or private, accept its terms on the Hub, and log in with `hf auth login` or HF_TOKEN."
    return f"Check the name. {advice}" if is_refused else None


def _asked_pause(error: BaseException) -> float | None:
    """Return the seconds that a busy server asks for: in Retry-After, or as the Hub does, in RateLimit."""
    if status_of(error) not in (429, 503):
        return None
    for cause in _causes(error):
        headers = getattr(getattr(cause, "response", None), "headers", None) or getattr(cause, "headers", None) or {}
        retry_after = re.fullmatch(r"(\d+)", headers.get("Retry-After", ""))
        rate_limit = re.search(r"\br=0; *t=(\d+)", headers.get("RateLimit", ""))
        if found := retry_after or rate_limit:
            return float(found[1])
    return None


def status_of(error: BaseException) -> int | None:
    """Return the failed HTTP status behind an error, wherever aiohttp, gcsfs, the Hub's client or botocore keeps it."""
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        of_botocore = response.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(response, dict) else None
        of_response = of_botocore or getattr(response, "status_code", None)
        status = of_response or getattr(cause, "status", None) or getattr(cause, "code", None)
        if isinstance(status, int) and 400 <= status < 600:
            return status
    return None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
