"""Which ranks make the others wait.

A rank that waited elsewhere arrives late too, so lateness only makes a suspect. Over the periods in which it is
late, every rank's time is then set against its replicas', and the suspects are sifted:

1. One that spent longer than its replicas in other communication was waiting, and is dropped. If it waited for a
   partner, that partner takes its place.
2. Replicas leave one collective together, and step the optimizer before the next. Lateness in that next one is a
   rank's own, whatever it waited for before. It is small, and where it stands out it decides.
3. Waiting that is not timed looks like work, and so does a popular expert. A job that has either needs such
   direct evidence to name anybody. Groups within the replicas are also how hybrid sharding looks, so where only
   those hint at experts, a large new delay on one host counts too.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from operator import sub
from statistics import median
from typing import NamedTuple

from fabricwatch.config import LatencyConfig
from fabricwatch.diagnosis.evidence import patterns
from fabricwatch.diagnosis.evidence.comparison import compare
from fabricwatch.diagnosis.evidence.layout import Layout
from fabricwatch.diagnosis.evidence.patterns import STANDS_OUT, Onset, Pattern, mostly_above, points_of
from fabricwatch.diagnosis.evidence.timings import Samples, Timings, host_in

NEARLY = 0.8  # of the share for an incident; an estimate that comes so close is put to the step times
# A wait elsewhere explains lateness from this part of it, since overlapped reductions count one delay several times.
EXPLAINS = 0.35
CEILING = 1.5  # times the waiting that a rank causes; a step cannot grow by more than is waited
# Lateness after the optimizer is at most this part of the waiting before it, and at least this part of the rank's delay.
SLIGHT, OPTIMIZER = 1 / 4, 1 / 60
# The rest are shares of wall time.
MOST_SHARE = 0.99
LEAST_WAIT, TELLING_WAIT, CLEAR_WAIT = 0.015, 0.035, 0.06  # healthy partners differ by less than the second
BEYOND_ROUTING = 0.3  # more own work than the routing of tokens gives one rank
BEYOND_SAMPLING = 0.15  # more lateness than any sampling of a healthy job's calls shows
# Lateness after the optimizer: what GPUs of one model never differ by, and what counts if it is new.
CLEARLY_OWN, NEWLY_OWN = 0.002, 0.0012
MOST_OWN = 0.025  # more than that is not from an optimizer


class Late(NamedTuple):
    process: str
    series: Samples
    comm_rank: int
    seconds: float  # for each call, while it is late
    share: float  # of wall time
    ceiling: float  # a step that grew by more has some other cause too
    onset: Onset
    duty: float = 1.0  # the share of steps in which it is late
    periods: Sequence[tuple[float, float]] = ()
    departs: bool = True  # by enough of the collective's time for an alert
    proved: bool = True
    in_optimizer: bool = False  # it is late where no Send or Recv can have held it up

    def may_cost(self, share: float) -> bool:
        return self.ceiling >= CEILING * NEARLY * share


class _Suspect(NamedTuple):
    process: str
    pattern: Pattern
    share: float


def late_ranks(timings: Timings, config: LatencyConfig, before: Sequence[Late]) -> list[Late]:
    layout, known = Layout(timings), {late.process: late.onset for late in before}
    # A job can have lateness that is harmless in one operation or pattern, beside some that is not.
    kinds: dict[tuple[bool, str], list[_Suspect]] = {}
    for series in layout.among_replicas:
        for suspect in _suspects(series, timings, config, known):
            kinds.setdefault((suspect.pattern.duty < 1, series.op), []).append(suspect)
    lesser: list[Late] = []
    for kind in sorted(kinds, key=lambda kind: (kind[0], -max(suspect.share for suspect in kinds[kind]))):
        found = _Sifting(timings, layout, config, kinds[kind], known).culprits()
        if any(late.proved and late.may_cost(config.incident_share) for late in found):
            return found
        lesser = lesser or found
    return lesser


def _suspects(
    series: Samples, timings: Timings, config: LatencyConfig, known: Mapping[str, Onset]
) -> Iterator[_Suspect]:
    steps = config.persist_steps
    if not series.rate or series.count < steps:
        return
    margin = min(config.node_departure * median(series.typical[-steps:]), config.min_wait_share / series.rate)
    slight = min(margin, CLEARLY_OWN / series.rate)
    # Nobody is later than the fastest rank's time shows, so most series need no closer look.
    if sorted(map(sub, series.typical, series.transfer))[-max(1, steps // 2) :][0] <= slight:
        return
    found = dict(patterns.bursts(series, CLEARLY_OWN / series.rate, steps))
    for rank, history in series.lateness.items():
        is_known = series.members.get(rank) in known
        latest = sorted([value for value in history[-3 * steps :] if value is not None][-steps:])
        if (
            not latest
            or (usual := latest[len(latest) // 2]) <= slight
            or not (is_known or 2 * mostly_above(latest) > slight)
        ):
            continue
        points = points_of(series.times, history)
        pattern = patterns.steady(points, slight, steps)
        # Slight lateness is how GPUs differ, unless it is new.
        if pattern and (pattern.seconds > margin or pattern.onset.is_known or is_known):
            found[rank] = pattern
        elif is_known and rank not in found and usual > margin / 2:
            # Once named, a rank stays so until it is clearly back.
            found[rank] = patterns.lasting(points, usual, steps)
    for rank, pattern in found.items():
        if (process := series.members.get(rank)) and timings.loads[process].replicas == series.comm:
            yield _Suspect(process, pattern, pattern.seconds * series.rate)


class _Sifting:
    """Tells the ranks that are slow from those that only wait for them."""

    def __init__(
        self,
        timings: Timings,
        layout: Layout,
        config: LatencyConfig,
        suspects: list[_Suspect],
        known: Mapping[str, Onset],
    ) -> None:
        self._layout, self._config, self._known = layout, config, known
        self._is_timed_pipeline, self._has_all_to_all = timings.pipelined, timings.all_to_all
        self._pattern = max(suspects, key=lambda suspect: suspect.share).pattern
        self._ranks = ranks = compare(timings, layout, self._pattern.periods)
        # Partners reach their replicas together, so one's lateness may be seen in the other's records.
        names = {partner for suspect in suspects for partner in layout.partners.get(suspect.process, ())}
        self._late = {
            name: ranks[name].late
            for name in names
            if ranks[name].late >= min(config.min_wait_share, config.node_departure * ranks[name].busy) > 0
        }
        self._hosts = {host_in(name) for name in names}
        self._longest = max(self._late.values(), default=0.0)

    def culprits(self) -> list[Late]:
        layout = self._layout
        slow, share = self._slow_in_optimizer()
        if slow:
            return self._named(slow, in_optimizer=share)
        if not self._late:
            return []
        if layout.has_experts:
            return self._named(self._beyond_routing())
        if waited_for := self._waited_for():
            names = self._leading(waited_for)
            # A rank that waits in an untimed Recv for the slow one keeps its own partners waiting too.
            return self._named(names, proved=not layout.hides_waits or layout.is_one_stage(names))
        free = self._leading(
            {name for name, share in self._with_hosts().items() if self._is_free(name, share)}
        )
        if not layout.hides_waits:
            return self._named(free)
        # While only one stage is late, the slow rank may be in another, and yet to pass the tests.
        return [] if layout.is_one_stage(free) else self._named(free, proved=False)

    def _beyond_routing(self) -> set[str]:
        """Returns the ranks of one host that have become later than a popular expert would make them."""
        if self._has_all_to_all or not self._pattern.onset.is_known or self._layout.hides_waits:
            return set()
        free = {name for name, share in self._late.items() if self._is_free(name, share)}
        is_gross = all(self._ranks[name].own_work >= BEYOND_ROUTING for name in free)
        return free if is_gross and len({host_in(name) for name in free}) == 1 else set()

    def _is_free(self, name: str, share: float) -> bool:
        """Says whether so much lateness is more than the rank's waiting elsewhere explains."""
        rank = self._ranks[name]
        return (rank.is_placed or len(self._layout.partners[name]) == 1) and rank.waited < _explaining(share)

    def _is_felt(self, name: str) -> bool:
        rank = self._ranks[name]
        return rank.felt >= rank.late / 2 or rank.late >= BEYOND_SAMPLING or name in self._known

    def _leading(self, names: set[str]) -> set[str]:
        """Keeps those with about the most work of their own. One with far more may be yet to pass the tests."""
        work = {name: rank.own_work for name, rank in self._ranks.items() if name in names or rank.late}
        worst = max(sorted(work), key=work.__getitem__)
        names = {name for name in names if work[name] >= min(work[worst], work[worst] / 2)}
        # Some of a slow rank's delay reaches the other stages of its pipeline without their waiting any longer.
        return {
            name for name in names if not self._is_timed_pipeline or self._layout.is_one_stage({name, worst})
        }

    def _with_hosts(self) -> dict[str, float]:
        """Returns the suspects, and the ranks that are as late on the same host but fall just short of the tests."""
        late = {name: share for name, share in self._late.items() if self._is_felt(name)}
        least = {host_in(name): late[name] / 2 for name in sorted(late, key=late.__getitem__)}
        ranks = self._ranks.items()
        return late | {
            name: rank.late for name, rank in ranks if rank.late >= least.get(host_in(name), math.inf)
        }

    def _waited_for(self) -> set[str]:
        """Returns the ranks that a suspect waited for, and that waited for nobody."""
        found = set()
        for name, share in self._late.items():
            waits = {partner: self._ranks[partner].waited for partner in self._layout.partners[name]}
            longest, gap = max(waits.values()), max(waits.values()) - min(waits.values())
            if gap >= max(_explaining(share), TELLING_WAIT):
                found |= {
                    p for p, wait in waits.items() if longest - wait >= gap / 2 and self._is_free(p, share)
                }
        return found

    def _slow_in_optimizer(self) -> tuple[set[str], float]:
        """Returns the ranks that stand out in an operation that has little of the waiting, and by how much."""
        ranks = self._ranks
        for op in sorted({op for rank in ranks.values() for op in rank.by_op}):
            shares = {name: self._own_lateness(name, op) for name in self._ranks}
            top = max(shares.values())
            names = {name for name, share in shares.items() if STANDS_OUT * share > top}
            # Ranks on several hosts have waited for one slow link.
            if top < max(NEWLY_OWN, self._longest / 200) or len({host_in(name) for name in names}) != 1:
                continue
            if self._is_slight(op, names, top) and all(
                shares[n] >= top / 2 and self._fits(n, op, top) for n in names
            ):
                # The times of an exchange between experts are too uneven to say who waited.
                free = {
                    name for name in names if self._layout.has_experts or ranks[name].waited < TELLING_WAIT
                }
                return free, top
        return set(), 0.0

    def _is_slight(self, op: str, names: set[str], share: float) -> bool:
        """Says whether so much lateness in one operation is too little to be what the ranks brought to the others."""
        ranks = self._ranks
        figures = (each for name in (*names, *self._late) for each in (ranks[name].spread, ranks[name].by_op))
        waits = [wait for by_op in figures for other, wait in by_op.items() if other != op]
        if not waits or share <= SLIGHT * max(waits):
            return bool(waits)
        # A sampling Inspector may have missed the reductions that were waited in. The new weights are gathered.
        is_alone = len(names) == 1 and ranks[min(names)].consistent == {op}
        return is_alone and op == "AllGather" and share <= MOST_OWN

    def _own_lateness(self, name: str, op: str) -> float:
        """Ranks with the same experts reduce their gradients together, so only a difference among them is one's own."""
        share = self._ranks[name].by_op.get(op, 0.0)
        if (others := self._layout.same_experts.get(name)) is None:
            return share
        if not others:  # they are out of view
            return share if abs(self._ranks[name].waited) < share / 2 else 0.0
        return share - median([self._ranks[other].by_op.get(op, 0.0) for other in others])

    def _fits(self, name: str, op: str, share: float) -> bool:
        """Says whether a rank's lateness after the optimizer goes with the suspects', and is more than GPUs differ by."""
        rank = self._ranks[name]
        is_near = host_in(name) in self._hosts or rank.late >= self._longest / STANDS_OUT > 0
        return (
            is_near
            and op in rank.consistent
            and (
                share >= CLEARLY_OWN
                or name in self._known
                or STANDS_OUT * rank.at_other_times.get(op, share) < share
            )
        )

    def _named(self, names: set[str], proved: bool = True, in_optimizer: float = 0.0) -> list[Late]:
        found, pattern, config = [], self._pattern, self._config
        for name in sorted(names):
            if not (rank := self._ranks[name]).worst:
                continue
            share, series, comm_rank = rank.worst
            # Its partners' waiting shows its delay where its own records are few, or a slow link absorbs it.
            waits = [self._ranks[partner].waited - rank.waited for partner in self._layout.partners[name]]
            delay = min(max(rank.own_work, rank.late, *waits), self._longest)
            cost = (
                min(max(self._longest, rank.spread_rise) if in_optimizer else delay, MOST_SHARE)
                * pattern.duty
            )
            onset = pattern.onset if pattern.onset.is_known else self._known.get(name, pattern.onset)
            # A sampling Inspector can miss the very calls in which the others wait.
            ceiling = max(CEILING * cost, in_optimizer / OPTIMIZER * pattern.duty * onset.is_known)
            seconds = share / series.rate if share > 0 else 0.0
            departs = seconds > config.node_departure * median(series.typical[-config.persist_steps :])
            found.append(
                Late(
                    name, series, comm_rank, seconds, cost, min(ceiling, MOST_SHARE), onset, pattern.duty,
                    pattern.periods, departs or name in self._known, proved, bool(in_optimizer),
                )
            )  # fmt: skip
        if any(late.may_cost(config.incident_share) for late in found):
            return found
        worst = max((late.share for late in found), default=0.0)
        # Some GPU is always the slowest. At little cost, that is worth an alert only if it is far from the rest.
        others = (sum(rank.by_op.values()) for name, rank in self._ranks.items() if name not in names)
        return found if pattern.duty == 1 and worst >= STANDS_OUT * max(others, default=0.0) else []


def _explaining(share: float) -> float:
    """Returns the least waiting that explains so much lateness."""
    return min(max(EXPLAINS * share, LEAST_WAIT), CLEAR_WAIT)
