"""Learns the normal gap between the beats of one signal. One long pause does not change it."""

from msgspec import Struct

from fabricwatch.structs import often_set

RECURRENCES = 3  # a gap is normal once it has happened this often
MAX_GAPS = 60
# A gap is forgotten after this many seconds, or this many times its length if that is longer.
GAP_LIFE, GAP_LIFE_MULTIPLE = 120, 20


class Gap(Struct, array_like=True, gc=False):
    length: float
    at: float
    outdone: int = 0  # unused, and kept so that a stored state opens whole


@often_set
class Pace(Struct):
    last: float = 0.0
    beats: int = 0
    gaps: list[Gap] = []  # the latest, and those that could still be among the longest once older ones expire
    first: float = 0.0

    def beat(self, time: float, learn: bool = True) -> None:
        if self.beats and learn:
            self.learn(time - self.last, time)
        self.first, self.last = self.first if self.beats else time, time
        self.beats += 1

    def learn(self, length: float, time: float) -> None:
        self.gaps.append(Gap(length, time))
        if len(self.gaps) > 2 * MAX_GAPS:
            self.longest()

    def longest(self) -> list[float]:
        """Returns the longest gaps that have not expired, longest first, and forgets those that no longer matter.

        A gap is of no further use once three later ones are as long, since those will outlive it.
        """
        kept, longest, outdone = list[Gap](), list[float](), -1.0
        for gap in reversed(self.gaps):
            if (length := gap.length) <= outdone:
                continue
            if (age := self.gaps[-1].at - gap.at) < GAP_LIFE or age < GAP_LIFE_MULTIPLE * length:
                kept.append(gap)
                longest.append(length)
                longest.sort(reverse=True)
                del longest[RECURRENCES:]
                outdone = longest[-1] if len(longest) == RECURRENCES else outdone
        # Past the limit, the shortest go, but for the very latest.
        del kept[RECURRENCES : -MAX_GAPS + RECURRENCES]
        self.gaps = kept[::-1]
        return longest

    @property
    def normal(self) -> float | None:
        longest = self.longest()
        return longest[-1] if len(longest) == RECURRENCES else None
