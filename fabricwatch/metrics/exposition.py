"""One scrape's samples, in Prometheus's text format."""

import io
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from prometheus_client import generate_latest
from prometheus_client.metrics_core import Metric

from fabricwatch.metrics.families import FAMILIES

MAX_LABEL = 128
MAX_NEXT_STEP = 512  # the one label that holds sentences
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"  # the one that every scraper reads


class _Shape(NamedTuple):
    """What the series of one name and one set of label names share."""

    name: str
    labels: tuple[str, ...]


class _Family(NamedTuple):
    kind: str
    text: str
    samples: dict[tuple[Any, ...], float]  # by shape and label values


class _OneFamily(NamedTuple):
    metric: Metric

    def collect(self) -> list[Metric]:
        return [self.metric]


@lru_cache(maxsize=1024)
def _shape(name: str, *labels: str) -> _Shape:
    return _Shape(name, tuple(sorted(labels)))


@lru_cache(maxsize=4096)
def _clean(name: str, label: str) -> str:
    """Makes a label's value safe to serve. One label that is not UTF-8 would fail the whole scrape."""
    return label[: MAX_NEXT_STEP if name == "next_step" else MAX_LABEL].encode(errors="replace").decode()


class Exposition:
    """One scrape's samples. A repeated series would fail the whole scrape, so the first one wins.

    A collector has over 100,000 series. The client library's objects for them cost more memory than the
    ports do, so each is kept as one tuple of shared strings, and the library gets one family at a time.
    """

    def __init__(self) -> None:
        self._families: dict[str, _Family] = {}
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def add(
        self, family: str, value: float, labels: Mapping[str, str | None] | None = None, part: str = ""
    ) -> None:
        kind, text, _, _ = FAMILIES[family]
        name = f"fabricwatch_{family}"
        known = self._families.get(name) or self._families.setdefault(name, _Family(kind, text, {}))
        self._put(known, name + ("_total" if kind == "counter" else part), labels or {}, value)

    def include(self, metrics: Iterable[Metric]) -> None:
        for metric in metrics:
            known = self._families.setdefault(metric.name, _Family(metric.type, metric.documentation, {}))
            for sample in metric.samples:
                self._put(known, sample.name, sample.labels, sample.value)

    def _put(self, family: _Family, name: str, labels: Mapping[str, str | None], value: float) -> None:
        shape = _shape(name, *[key for key, label in labels.items() if label])
        if (series := (shape, *[_clean(key, labels[key]) for key in shape.labels])) not in family.samples:
            family.samples[series] = value
            self._count += 1

    def text(self) -> bytes:
        """Returns the series in Prometheus's text format."""
        body = io.BytesIO()
        for metric in self.collect():
            # The library holds three copies of whatever it writes at once.
            body.write(generate_latest(_OneFamily(metric)))
        return body.getvalue()

    def collect(self) -> Iterator[Metric]:
        """Yields each family as the client library's object."""
        for name, (kind, text, samples) in self._families.items():
            metric = Metric(name, text, kind)
            for (shape, *labels), value in samples.items():
                metric.add_sample(shape.name, dict(zip(shape.labels, labels, strict=True)), value)
            yield metric
