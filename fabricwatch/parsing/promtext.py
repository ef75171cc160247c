"""Prometheus text, a line at a time: a scrape, or a recording of many with timestamps."""

import re
from functools import lru_cache

from fabricwatch.events import Counter, Event, short_host
from fabricwatch.parsing.counter_names import CounterNames, Field, raw_value

MAX_SERIES = 200_000
HOST_LABELS = ("hostname", "Hostname", "host", "nodename", "node", "instance")
_LOOPBACK = frozenset({"localhost", "127.0.0.1", "::1", "0.0.0.0"})

# Possessive quantifiers keep the cost linear on lines that only look like samples.
_NAME = r"[A-Za-z_:][A-Za-z0-9_:]*+"
_QUOTED = r'(?:[^"\\]++|\\.)*+'
_FLOAT = r"[+-]?+(?:\d++\.?+\d*+|\.\d++)(?:[eE][+-]?+\d++)?+"
_START = re.compile(rf"({_NAME})(?:[{{ \t]|$)")
_SAMPLE = re.compile(
    rf'(?:\s*+\{{((?:\s*+\w++\s*+=\s*+"{_QUOTED}"\s*+(?:,|(?=\}})))*+)\s*+\}}\s*+|\s++)'
    rf"({_FLOAT}|NaN|[+-]?Inf)(?:\s++({_FLOAT}))?+(?:\s++# \{{.*+)?+\s*+",
    re.ASCII,
)
_LABEL = re.compile(rf'(\w++)\s*+=\s*+"({_QUOTED})"', re.ASCII)
_HEADER = re.compile(rf"# (?:HELP {_NAME}(?:\s|$)|TYPE {_NAME} [a-z]++\s*$)")


@lru_cache(maxsize=4096)
def host_of(address: str) -> str:
    """The short host name in ``HOST``, ``HOST:PORT`` or ``[V6]:PORT``."""
    if address.startswith("["):
        return address[1:].partition("]")[0]
    return short_host(address.partition(":")[0] if address.count(":") == 1 else address)


def _seconds(stamp: str) -> float:
    number = float(stamp)
    if not 0 <= number < 1e14:
        raise ValueError("the timestamp is out of range")
    # Prometheus counts whole milliseconds and OpenMetrics seconds. As the former, ten digits are in 1970.
    return number if 1e9 <= number < 1e10 or (number < 1e9 and "." in stamp) else number / 1000


def _unescaped(text: str) -> str:
    if "\\" not in text:
        return text
    return re.sub(r"\\(.)", lambda match: "\n" if match[1] == "n" else match[1], text)


class PromText:
    """Reads one source, which is ``certain`` if it can be nothing but Prometheus text.

    ``host`` owns the samples whose labels name no other.
    """

    def __init__(
        self, names: CounterNames, source: str, host: str | None = None, *, certain: bool = False
    ) -> None:
        self._metrics = names.metrics
        self._source = source
        self._host = host
        self._certain = certain
        self._first_metric: dict[tuple[str | None, ...], str] = {}

    def parse(self, line: str, number: int) -> list[Event] | None:
        """None if the line is not Prometheus text. Raises ValueError if a known metric is malformed."""
        if line.startswith("#"):
            self._certain |= (header := bool(_HEADER.match(line)))
            return [] if header or (self._certain and line.rstrip() == "# EOF") else None
        if not (start := _START.match(line)):
            return None
        metric = start[1]
        sample = _SAMPLE.fullmatch(line, len(metric))
        if metric not in self._metrics:
            # "step 100" is a valid sample too, so a bare one counts only among unmistakable ones.
            self._certain |= bool(sample and sample[1])
            return [] if sample and self._certain else None
        if not sample:
            raise ValueError(f"{metric}: not a valid sample")
        self._certain = True
        try:
            return self._events(metric, sample, number)
        except ValueError as error:
            raise ValueError(f"{metric}: {error}") from None

    def _events(self, metric: str, sample: re.Match[str], number: int) -> list[Event]:
        if (raw := raw_value(sample[2])) is None:
            return []
        meaning = self._metrics[metric]
        labels = dict(_LABEL.findall(sample[1] or ""))
        fields: dict[Field, str] = {}
        for field, label in meaning.labels.items():
            if text := labels.get(label):
                fields[field] = host_of(text) if field == "switch" else _unescaped(text)
            elif field != "port" or "switch" in meaning.labels:
                raise ValueError(f"the label {label} is missing")
        time = _seconds(sample[3]) if sample[3] else None
        host = self._owner(labels)
        event = meaning.event(raw, fields, time=time, host=host, source=self._source, line=number)
        return [] if isinstance(event, Counter) and self._is_second_name(event, metric) else [event]

    def _owner(self, labels: dict[str, str]) -> str | None:
        for label in HOST_LABELS:
            if (text := labels.get(label)) and (host := host_of(text)):
                return self._host or host if host in _LOOPBACK else host
        return self._host

    def _is_second_name(self, c: Counter, metric: str) -> bool:
        """Two metrics for one quantity have different totals, which would read as resets and bursts."""
        if len(self._first_metric) >= MAX_SERIES:
            self._first_metric.clear()
        key = (c.name, c.host, c.device, c.switch, c.port, c.queue, c.direction, c.priority)
        return self._first_metric.setdefault(key, metric) != metric
