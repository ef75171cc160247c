"""gNMI paths as gnmic and Telegraf turn them into Prometheus names, behind a prefix the operator chose."""

import re
from collections.abc import Mapping

from msgspec.structs import replace

from fabricwatch.parsing.counter_names import Meaning

MAX_CACHED = 8192


def _flat(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]+", "_", text)


def _bare(path: str) -> str:
    return "/".join(filter(None, (element.rpartition(":")[2] for element in path.split("/"))))


class Relayed:
    def __init__(self, paths: Mapping[str, Meaning]) -> None:
        self._paths = paths
        self._leaves = tuple({"_" + _flat(path.rpartition("/")[2]) for path in paths})
        self._cache: dict[tuple[str, str, tuple[str, ...]], Meaning | None] = {}

    def may_know(self, metric: str) -> bool:
        return metric.endswith(self._leaves)

    def meaning(self, metric: str, labels: Mapping[str, str]) -> Meaning | None:
        key = metric, labels.get("path", ""), tuple(labels)
        if key not in self._cache:
            if len(self._cache) >= MAX_CACHED:
                self._cache.clear()
            self._cache[key] = self._gnmic(metric) or self._telegraf(*key)
        return self._cache[key]

    def _gnmic(self, metric: str) -> Meaning | None:
        """The name ends with the whole path, and a key's label is ``<element>_<key>``."""
        for path, meaning in self._paths.items():
            if f"_{metric}".endswith(f"_{_flat(path)}"):
                labels = {field: _flat(tag) for field, tag in meaning.labels.items()}
                return replace(meaning, labels={**labels, "switch": "source"})
        return None

    def _telegraf(self, metric: str, above: str, present: tuple[str, ...]) -> Meaning | None:
        """The name ends with what follows the label ``path``, and a key's label is the bare key."""
        found = []
        above = _bare(above)
        for path, meaning in self._paths.items():
            below = path[len(above) + 1 :] if above and path != above else path.rpartition("/")[2]
            if (above and not f"{path}/".startswith(f"{above}/")) or not metric.endswith(f"_{_flat(below)}"):
                continue
            labels = dict(meaning.labels)
            for field, tag in meaning.labels.items():
                # Of two keys with one name, the second is labelled with its path.
                longer = (label for label in present if f"_{label}".endswith(f"_{_flat(tag)}"))
                labels[field] = next(longer, _flat(tag.partition("_")[2]))
            wanted = set(labels.values())
            # A subinterface has the same leaves as its interface, and one more key.
            if len(wanted) == len(labels) and wanted <= set(present) and "index" not in set(present) - wanted:
                found.append(replace(meaning, labels={**labels, "switch": "source"}))
        return found[0] if len(found) == 1 else None
