"""Sweeps between pairs of nodes: which pairs are slow, and whether that proves a node bad."""

from collections import Counter
from collections.abc import Mapping, Set
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from fabricwatch.archive.file import Point, Series, Shape

Hosts = tuple[str, ...]
MIN_PAIRS = 3


class Pairwise(Struct):
    pairs: int  # How many were tested.
    slow_pairs: list[list[str]]  # Those that were slow.
    incomplete_pairs: list[list[str]]  # Those that did not finish.
    bad_nodes: list[str]  # Nodes that are proved bad.
    # A suspect, without proof. It is null for fewer than two such pairs.
    in_every_slow_pair: str | None = None
    in_every_incomplete_pair: str | None = None  # The same for the pairs that did not finish.

    def leads(self) -> list[str]:
        """Says which nodes are common to the pairs that failed, without being proved bad."""
        kinds = (
            (self.in_every_slow_pair, self.slow_pairs, "slow"),
            (self.in_every_incomplete_pair, self.incomplete_pairs, "unfinished"),
        )
        return [
            f"{host} is in each of the {len(pairs):,} {kind} pairs, which makes it a suspect and is no proof"
            for host, pairs, kind in kinds
            if host and host not in self.bad_nodes
        ]


class Outcomes(NamedTuple):
    """Pairs of nodes, by how their sweeps went. A pair can be both slow and incomplete."""

    good: set[Hosts]
    slow: set[Hosts]
    incomplete: set[Hosts]

    @property
    def cleared(self) -> set[str]:
        return {host for pair in self.good for host in pair}

    @property
    def bad_nodes(self) -> list[str]:
        """The nodes that are good with no partner, and fail with several that are good with others."""
        cleared, weight = self.cleared, Counter[str]()
        # A sweep also stops for a time limit, so that weighs less than a measurement: it takes three, not two.
        for pair in self.slow | self.incomplete:
            for host, partner in (pair, pair[::-1]):
                if host not in cleared and partner in cleared:
                    weight[host] += 3 if pair in self.slow else 2
        return sorted(host for host, total in weight.items() if total >= 6)


def better_pairs(by_hosts: Mapping[Hosts, list[Series]]) -> dict[Shape, Series]:
    """What good pairs achieve. The lower quartile, since one bad node of four spoils half of the pairs."""
    alike: dict[Shape, list[Series]] = {}
    for hosts, found in by_hosts.items():
        for series in found if len(hosts) == 2 else ():
            alike.setdefault(series.shape, []).append(series)
    references = {}
    for shape, group in alike.items():
        sizes: dict[int, list[float]] = {}
        for series in group:
            for point in series.points:
                sizes.setdefault(point.bytes, []).append(point.median)
        points = [
            Point.of(size, [sorted(times)[(len(times) - 1) // 4]])
            for size, times in sorted(sizes.items())
            if len(times) >= MIN_PAIRS
        ]
        if points:
            references[shape] = replace(group[0], points=points)
    return references


def _common_node(pairs: set[Hosts]) -> str | None:
    return min(set.intersection(*map(set, pairs)), default=None) if len(pairs) > 1 else None


def locate(outcomes: Outcomes, unjudged: Set[Hosts] = frozenset()) -> Pairwise | None:
    """Says which nodes the failed pairs point at. Returns None for too few pairs."""
    good, slow, incomplete = outcomes
    if (count := len(good | slow | incomplete | unjudged)) < MIN_PAIRS:
        return None
    return Pairwise(
        count, sorted(map(list, slow)), sorted(map(list, incomplete)), outcomes.bad_nodes,
        _common_node(slow), _common_node(incomplete),
    )  # fmt: skip
