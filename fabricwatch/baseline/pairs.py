"""Sweeps between pairs of nodes: which pairs are slow, and whether that proves a node bad."""

from collections.abc import Iterable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from fabricwatch.archive.file import Point, Series, Shape
from fabricwatch.baseline.judge import Result

Hosts = tuple[str, ...]
MIN_PAIRS = 3


class Pairwise(Struct):
    pairs: int
    slow_pairs: list[list[str]]
    incomplete_pairs: list[list[str]]
    bad_nodes: list[str]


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


def locate(results: list[Result], unfinished: Iterable[Hosts]) -> Pairwise | None:
    """A node is bad if it is good with no partner, and fails with several that are good with others."""
    slow = {tuple(r.hosts) for r in results if len(r.hosts) == 2 and r.verdict == "regression"}
    incomplete = {hosts for hosts in unfinished if len(hosts) == 2}
    measured = {tuple(r.hosts) for r in results if len(r.hosts) == 2}
    if len(measured | incomplete) < MIN_PAIRS:
        return None
    good = {tuple(r.hosts) for r in results if len(r.hosts) == 2 and r.verdict == "pass"} - slow - incomplete
    cleared = {host for pair in good for host in pair}
    # A sweep also stops for a time limit, so that weighs less than a measurement: it takes three, not two.
    weight: dict[str, float] = {}
    for pair in slow | incomplete:
        for host, partner in (pair, pair[::-1]):
            if host not in cleared and partner in cleared:
                weight[host] = weight.get(host, 0) + (3 if pair in slow else 2)
    return Pairwise(
        len(measured | incomplete),
        sorted(map(list, slow)),
        sorted(map(list, incomplete)),
        sorted(host for host, total in weight.items() if total >= 6),
    )
