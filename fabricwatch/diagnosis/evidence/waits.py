"""The wait graph: who waits for whom in a hang.

A rank that has queued less than a peer is behind, and that peer waits for it. A rank that waits in one group
falls behind in its others, so the culprit is the one that is behind and waits for nobody.

Equal counts can hide a wait. A rank's calls run in the order in which it queued them, so a Send behind a stuck
AllReduce has not been made, and its receiver is waiting too. The graph follows that until nothing changes.

A GPU that has not started a queued call which a peer's has, and is in no other call, is stuck. But it may be in a
kernel that waits for peers unseen, so a rank that never made a call comes first, and several hosts prove nothing.

A rank that is behind is not proved to be the culprit if it may be waiting for a rank out of view, or if all
that is known is that one rank went ahead of the majority.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable
from typing import NamedTuple

from fabricwatch.diagnosis.evidence.positions import PAIR, Lockstep, Position
from fabricwatch.diagnosis.evidence.roster import Key, Who

NAMELESS = Who().key
MAX_WITNESSES = 64  # peers that are asked whether they have finished a call


class Lag(NamedTuple):
    """How one rank holds its peers up."""

    lockstep: Lockstep
    position: Position
    peer: Position | None  # one that has got further; None if the rank does not answer at all

    @property
    def who(self) -> Who:
        return self.position.who


class WaitGraph:
    def __init__(self, locksteps: list[Lockstep], gave_up: Iterable[Key]) -> None:
        self._locksteps = locksteps
        self.behind: dict[Key, Lag] = {}
        self.stuck: dict[
            Key, Lag
        ] = {}  # on a call that its peers have finished, or before one that they have started
        self.waiting: set[Key] = {NAMELESS, *gave_up}
        self.alone_ahead: dict[Key, Lag] = {}
        self._alone_behind: set[Key] = set()
        self._behind_many: set[Key] = set()  # behind more than a lone leader
        self._overtaken: set[Key] = set()  # peers went past its very last call, so that call has finished
        self._open_ended: list[set[Key]] = []  # the leaders of each group that is not all in view
        self._self_reported: set[Key] = set()  # its source says what it has finished
        self._unstarted: dict[Key, Lag] = {}
        self._nameless_in = 0
        for lockstep in locksteps:
            self._compare(lockstep)
            self._find_stuck(lockstep)
            self._find_unstarted(lockstep)
        self.proved, self.likely, self.doubtful = self._sort_unstarted() or self._sort_roots()

    def _compare(self, lockstep: Lockstep) -> None:
        positions = lockstep.positions
        counted = [position for position in positions if position.queued is not None]
        least = min((position.queued or 0 for position in counted), default=0)
        pending = [position for position in counted if _is_pending(position, least)]
        self.waiting.update(p.who.key for p in (*pending, *(p for p in positions if p.waiting)))
        self._self_reported.update(p.who.key for p in positions if p.finished is not None)
        self._nameless_in += any(position.who.key == NAMELESS for position in counted)
        for position in positions:
            if position.health == "silent":
                self.behind[position.who.key] = Lag(lockstep, position, None)
                self._behind_many.add(position.who.key)
        most = max((position.queued or 0 for position in counted), default=None)
        if not lockstep.complete and most != 0:
            self._open_ended.append({p.who.key for p in positions if p.queued == most})
        if pending:
            self._note_laggards(lockstep, counted, max(pending, key=lambda position: position.queued or 0))

    def _note_laggards(self, lockstep: Lockstep, counted: list[Position], leader: Position) -> None:
        lagging = [position for position in counted if (position.queued or 0) < (leader.queued or 0)]
        is_crowd = len(counted) > PAIR
        leads_alone = is_crowd and len(lagging) == len(counted) - 1
        if leads_alone:
            self.alone_ahead.setdefault(leader.who.key, Lag(lockstep, leader, lagging[0]))
        if is_crowd and len(lagging) == 1:
            self._alone_behind.add(lagging[0].who.key)
        for position in lagging:
            key = position.who.key
            if key not in self.behind or (lockstep.unit and not self.behind[key].lockstep.unit):
                self.behind[key] = Lag(lockstep, position, leader)
            if not leads_alone:
                self._behind_many.add(key)
            if position.order[:1] == (0,):
                self._overtaken.add(key)

    def _find_stuck(self, lockstep: Lockstep) -> None:
        witnesses = lockstep.positions[:MAX_WITNESSES]
        for position in lockstep.positions:
            call = position.calls.get(position.at or 0) if position.whole and position.waiting else None
            if call and call.is_mutual and position.queued != position.finished:
                past = [peer for peer in witnesses if (peer.finished or 0) >= (position.at or 0)]
                if 2 * len(past) >= len(witnesses):
                    self.stuck.setdefault(position.who.key, Lag(lockstep, position, past[0]))

    def _find_unstarted(self, lockstep: Lockstep) -> None:
        known = [position for position in lockstep.positions if position.started is not None]
        leader = max(known, key=lambda position: position.started or 0, default=None)
        for position in known:
            reached = min(position.queued or 0, leader.started or 0) if leader else 0
            if not position.waiting and (position.started or 0) < reached:
                self._unstarted.setdefault(position.who.key, Lag(lockstep, position, leader))

    def _sort_unstarted(self) -> tuple[dict[Key, Lag], dict[Key, Lag], dict[Key, Lag]] | None:
        """Returns the stuck GPUs as ``_sort_roots`` would, unless there are none or something explains them."""
        idle = (key for key in self.behind if key not in self.waiting)
        if not self._unstarted or any(
            key in self._self_reported or not self.behind[key].peer for key in idle
        ):
            return None
        if len({lag.who.host for lag in self._unstarted.values()}) > 1:
            return {}, {}, self._unstarted
        self.stuck = self._unstarted
        self.waiting -= self.stuck.keys()
        return (self.stuck, {}, {}) if len(self.stuck) == 1 else ({}, self.stuck, {})

    def _sort_roots(self) -> tuple[dict[Key, Lag], dict[Key, Lag], dict[Key, Lag]]:
        """Returns the ranks that hold the others up: those proved, those likely, and those that only seem to."""
        if self.stuck:
            return self.stuck, {}, {}
        by_counts = {key: lag for key, lag in self.behind.items() if key not in self.waiting}
        held_up = _held_up_in_order(self._locksteps) if by_counts else set()
        roots = {key: lag for key, lag in by_counts.items() if key not in held_up}
        # The calls of one batch run together, so following their order can leave nobody at fault.
        unsure = set() if roots else set(by_counts)
        self.waiting |= held_up - unsure
        roots = roots or by_counts
        exposed = {key for leaders in self._open_ended if leaders <= roots.keys() for key in leaders}
        exposed -= self._self_reported
        doubtful = exposed - self._overtaken
        if len(roots) > 1:
            outvoted = roots.keys() - self._behind_many
            doubtful |= unsure | (outvoted if len(outvoted) > 1 else set())
            doubtful |= set(roots) if self._nameless_in > 1 else set()
        likely = (exposed | unsure) - doubtful
        proved = roots.keys() - doubtful - likely
        first, second, third = (
            {k: lag for k, lag in roots.items() if k in keys} for keys in (proved, likely, doubtful)
        )
        return first, second, third

    def skipper(self) -> dict[Key, Lag]:
        """Finds, in a deadlock across groups, the rank that alone went past one call and on to the next."""
        keys = self.alone_ahead.keys() & self._alone_behind
        return {key: self.behind[key] for key in keys} if len(keys) == 1 else {}


def _is_pending(position: Position, least: int) -> bool:
    """Says whether a rank has queued a call that has not finished."""
    queued = position.queued or 0
    if position.finished is not None and queued > position.finished:
        return True
    return queued > least and not position.whole


def _held_up_in_order(locksteps: list[Lockstep]) -> set[Key]:
    """Returns the ranks with a call that cannot finish, given that each rank's calls run in order."""
    ordered = [ls for ls in locksteps if any(p.order for p in ls.positions)]
    if not ordered:
        return set()
    counted = [[p for p in ls.positions if p.queued is not None and p.finished is None] for ls in locksteps]
    groups_of: dict[Key, list[int]] = {}
    for index, positions in enumerate(counted):
        for position in positions:
            groups_of.setdefault(position.who.key, []).append(index)
    # For each rank that is held up: how many of its latest calls are queued behind the one that cannot finish.
    unmade: dict[Key, float] = {}
    to_visit = set(range(len(counted)))
    while to_visit:
        changed = {key for index in to_visit for key in _hold_up(counted[index], unmade)}
        to_visit = {index for key in changed for index in groups_of[key]}
    return set(unmade)


def _hold_up(positions: list[Position], unmade: dict[Key, float]) -> list[Key]:
    """Finds each rank's first call that some peer has not made. Returns the ranks for which that is news."""
    made = [(p.queued or 0) - bisect_left(p.order, unmade.get(p.who.key, 0)) for p in positions]
    least, changed = min(made, default=0), []
    for position in positions:
        if pending := (position.queued or 0) - least:
            # A call from before the known order comes before all of it.
            ago = position.order[pending - 1] if pending <= len(position.order) else math.inf
            if ago > unmade.get(position.who.key, -1):
                unmade[position.who.key] = ago
                changed.append(position.who.key)
    return changed
