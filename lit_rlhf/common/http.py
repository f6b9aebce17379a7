"""Posting JSON to a server that may be busy, or away for a while."""

import http.client
import json
import threading
import time
import urllib.error
import urllib.request
from contextlib import suppress
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from typing import Any

from lit_rlhf.common.errors import UserError
from lit_rlhf.common.secrets import scrubbed
from lit_rlhf.common.terminal import one_line

FIRST_PAUSE, LONGEST_PAUSE = 0.5, 300.0  # seconds
_MOST_BYTES = 2**28


class ServerError(UserError):
    """`status` is HTTP's, or 0 if no answer came."""

    def __init__(self, message: str, status: int = 0, retry_after: float | None = None) -> None:
        super().__init__(scrubbed(message))
        self.status, self.retry_after = status, retry_after


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """They would take the key to another host."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


@dataclass
class Client:
    """It may be shared by threads. When the server asks one of them to wait, all do."""

    url: str
    headers: dict[str, str]
    timeout: float
    tries: int
    closed: threading.Event = field(default_factory=threading.Event)
    _quiet_until: float = 0.0

    def get(self, path: str) -> bytes:
        return self.post(path, None)

    def post(self, path: str, body: Any) -> bytes:
        """Tries again after 408, 429, 5xx and a lost connection."""
        tried = 0
        while not self.closed.is_set():
            if (pause := self._quiet_until - time.monotonic()) > 0:
                self.closed.wait(pause)
                continue
            try:
                return self._once(path, body)
            except ServerError as error:
                if (tried := tried + 1) == self.tries or not (
                    error.status in (0, 408, 429) or error.status >= 500
                ):
                    raise
                pause = FIRST_PAUSE * 2 ** (tried - 1) if error.retry_after is None else error.retry_after
                self._quiet_until = max(self._quiet_until, time.monotonic() + min(pause, LONGEST_PAUSE))
        raise ServerError(f"The request to {self.url} was given up.")

    def _once(self, path: str, body: Any) -> bytes:
        url, headers = self.url.rstrip("/") + path, {"Content-Type": "application/json", **self.headers}
        request = urllib.request.Request(url, None if body is None else json.dumps(body).encode(), headers)
        try:
            with urllib.request.build_opener(_NoRedirects).open(request, timeout=self.timeout) as reply:
                data = reply.read(_MOST_BYTES)
                # The line dropped midway, which `read` keeps quiet.
                if reply.length and len(data) < _MOST_BYTES:
                    raise http.client.IncompleteRead(data, reply.length)
                return data
        except urllib.error.HTTPError as error:
            with error:
                wait = _seconds(error.headers.get("Retry-After", ""))
                raise ServerError(
                    f"{url} answered {error.code}: {_message(error)}", error.code, wait
                ) from None
        except (OSError, http.client.HTTPException) as error:
            raise ServerError(f"{url} did not answer: {getattr(error, 'reason', error)}") from None


def _seconds(retry_after: str) -> float | None:
    """The header is a number of seconds or a date (RFC 9110, section 10.2.3)."""
    with suppress(ValueError):
        return max(0.0, float(retry_after))
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    return None


def _message(error: urllib.error.HTTPError) -> str:
    text = error.reason
    with suppress(OSError, http.client.HTTPException, ValueError, LookupError, TypeError):
        text = json.loads(text := error.read(65536).decode(errors="replace") or text)["error"]["message"]
    return one_line(str(text), 300)
