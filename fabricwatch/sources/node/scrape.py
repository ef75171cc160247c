"""Scrapes one Prometheus endpoint, such as node_exporter or rdma_exporter.

A scrape gets 5 s, and 60 s after a slow one. One that takes over 1 s is followed by a rest of four times as
long, up to a minute, since infiniband_exporter sweeps the whole fabric for each request. Redirects are not
followed. Proxy variables apply except to loopback, and ``SSL_CERT_FILE`` names a private certificate authority.
"""

import io
import time
import zlib

from fabricwatch.errors import FabricwatchError
from fabricwatch.events import Event, short_host
from fabricwatch.parsing.counter_names import CounterNames
from fabricwatch.parsing.node.promtext import PromText
from fabricwatch.serving.client import CUT_SHORT, Endpoint, RequestFailed, TooLarge
from fabricwatch.sources.node.renewals import Renewals

DEADLINE_SECONDS = 5
LONG_DEADLINE = 60  # for an exporter that sweeps a whole fabric for each request
MAX_BYTES = 32 << 20

_HEADERS = {"Accept": "text/plain;version=0.0.4", "Accept-Encoding": "gzip"}
_GZIP = zlib.MAX_WBITS | 16


def _unpack(packed: bytes, limit: int) -> bytes:
    """Unpacks gzip. urllib3 would accept a stream cut short, and half a number reads as a counter's reset."""
    unpacker = zlib.decompressobj(_GZIP)
    try:
        body = unpacker.decompress(packed, limit + 1)
    except zlib.error:
        raise RequestFailed("the response is not valid gzip") from None
    if len(body) > limit:
        raise TooLarge(limit)
    if not unpacker.eof:
        raise RequestFailed(CUT_SHORT)
    return body


class Scraper:
    """``target`` names the endpoint in messages. ``bad_lines`` is a total over all polls.

    Without a ``deadline``, one that was slow to answer gets longer the next time.
    """

    def __init__(
        self,
        url: str,
        names: CounterNames,
        local_host: str,
        *,
        deadline: float | None = None,
        max_bytes: int = MAX_BYTES,
    ) -> None:
        try:
            self._endpoint = Endpoint(url, use_proxy=True)
        except ValueError:
            raise FabricwatchError("a scrape URL should look like http://HOST:PORT/metrics") from None
        self.target = self._endpoint.name
        self.bad_lines = 0
        self._host = local_host if self._endpoint.is_local else short_host(self._endpoint.host)
        self._names = names
        self._given_deadline, self._is_slow = deadline, False
        self._renewals = Renewals()
        self._max_bytes = max_bytes

    def poll(self, now: float) -> list[Event]:
        """Blocks for up to the deadline. Raises FabricwatchError if the scrape fails."""
        began = time.monotonic()
        try:
            body = self._download(
                self._given_deadline or (LONG_DEADLINE if self._is_slow else DEADLINE_SECONDS)
            )
        except RequestFailed as error:
            raise self._error(str(error)) from None
        finally:
            self._is_slow = time.monotonic() - began > DEADLINE_SECONDS / 2
        parser = PromText(self._names, self.target, self._host, certain=True)
        events: list[Event] = []
        good = bad = 0
        for number, data in enumerate(io.BytesIO(body), 1):
            if not (line := data.decode("utf-8", "replace").strip()):
                continue
            try:
                found = parser.parse(line, number)
            except ValueError:
                found = None
            if found is not None:
                good += 1
                events += found
            elif not line.startswith("#"):
                bad += 1
        self.bad_lines += bad
        if bad and not good:
            raise self._error("the response is not Prometheus text")
        events = self._renewals.fresh(events, now)
        for event in events:
            if event.time is None:
                event.time = now
        return events

    def _download(self, deadline: float) -> bytes:
        path = self._endpoint.url.path or "/metrics"
        reply = self._endpoint.request(
            "GET", path, headers=_HEADERS, deadline=deadline, max_bytes=self._max_bytes
        )
        if reply.status != 200:
            raise RequestFailed(reply.status_in_words())
        if reply.headers.get("Content-Encoding", "").lower() == "gzip":
            return _unpack(reply.body, self._max_bytes)
        return reply.body

    def _error(self, problem: str) -> FabricwatchError:
        return FabricwatchError(f"cannot scrape {self.target}: {' '.join(problem.split())}")
