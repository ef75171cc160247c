"""When something happened, as far as logs can tell.

Many lines have no time, and hosts' clocks differ a little. So two things are ordered by their times if those
are clearly apart, else by their order in a stream that holds both, and often not at all.
"""

from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import NamedTuple

CLOCK_SKEW = 2  # seconds; stamps are often whole seconds, too


class Moment(NamedTuple):
    time: float = 0.0  # the earliest that it can be; 0 if unknown
    places: Mapping[str, int] = MappingProxyType({})  # its position in each stream that shows it
    slack: float = 0.0  # by how much later it can be


def earlier_by_time(one: Moment, other: Moment) -> bool:
    """Says whether the clocks alone put ``one`` first."""
    return bool(one.time and other.time) and one.time + one.slack + CLOCK_SKEW < other.time


def precedes(one: Moment, other: Moment) -> bool:
    """Says whether ``one`` is known to come first. It can be false both ways."""
    if earlier_by_time(one, other) or earlier_by_time(other, one):
        return one.time < other.time
    few, many = sorted((one.places, other.places), key=len)
    shared = [stream for stream in few if stream in many]
    return bool(shared) and all(one.places[stream] < other.places[stream] for stream in shared)


def first_of(moments: Iterable[Moment]) -> Moment:
    """Returns the moment at which the first of several things happened."""
    places: dict[str, int] = {}
    earliest = Moment()
    for moment in moments:
        if moment.time and (not earliest.time or moment.time < earliest.time):
            earliest = moment
        for stream, place in moment.places.items():
            places[stream] = min(place, places.get(stream, place))
    return Moment(earliest.time, places, earliest.slack)
