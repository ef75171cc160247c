"""Past samples into a real store. Unlike a backfill, remote write carries the marks that end a series."""

import struct
import urllib.request

from support.daemon_process import fetch
from support.services import DEADLINE, wait_for

STALE = struct.pack("<Q", 0x7FF0000000000002)
# One block for all time, so that any past moment can be written.
PROMETHEUS_FLAGS = ("--web.enable-remote-write-receiver", "--storage.tsdb.min-block-duration=1000d",
    "--storage.tsdb.retention.time=10y")  # fmt: skip
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def _varint(number):
    found = bytearray()
    while number > 127:
        found.append(number & 127 | 128)
        number >>= 7
    return bytes([*found, number])


def _field(number, data):
    return bytes([number << 3 | 2]) + _varint(len(data)) + data


def label(name, value):
    return _field(1, _field(1, name.encode()) + _field(2, value.encode()))


def sample(time, value):
    """None ends the series."""
    number = STALE if value is None else struct.pack("<d", value)
    return _field(2, b"\x09" + number + b"\x10" + _varint(round(time * 1000)))


def write(url, series):
    """Each of the series is its encoded labels, in order, and then its samples."""
    data = b"".join(_field(1, each) for each in series)
    # Snappy allows a block that is one literal.
    body = _varint(len(data)) + b"\xfc" + struct.pack("<I", len(data) - 1) + data
    headers = {"Content-Encoding": "snappy", "Content-Type": "application/x-protobuf"}
    _OPENER.open(urllib.request.Request(f"{url}/api/v1/write", body, headers), timeout=DEADLINE).close()


def columns(scrapes):
    """Each series' times and values. One that a scrape no longer has is ended, as Prometheus does."""
    found, before = {}, {}
    for time, host, series in scrapes:
        for key, value in (dict.fromkeys(before.get(host, ())) | series).items():
            found.setdefault(key, []).append((time, value))
        before[host] = series
    return found


def load(url, found):
    write(
        url,
        (
            b"".join([*(label(*pair) for pair in key), *(sample(*point) for point in points)])
            for key, points in found.items()
        ),
    )


def load_victoria_metrics(url, loads):
    """It answers before the samples can be found."""

    def stored():
        fetch(f"{url}/internal/force_flush")
        rows = (
            row for row in fetch(f"{url}/metrics")[1].splitlines() if row.startswith('vm_rows{type="storage')
        )
        return sum(int(row.split()[-1]) for row in rows)

    expected = stored() + sum(len(points) for found in loads for points in found.values())
    for found in loads:
        load(url, found)
    wait_for(lambda: stored() >= expected, "VictoriaMetrics to store the samples")
