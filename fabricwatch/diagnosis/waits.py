"""Who waits for whom in a hang.

In each group a rank that has queued less than a peer is behind, and that peer waits for it. A rank that
waits in one group falls behind in its others, so the culprit is the one that is behind and waits for
nobody. That is only proved if it cannot be waiting for a rank that is out of view.
"""

from typing import NamedTuple

from fabricwatch.diagnosis.case import Case, Who, quote
from fabricwatch.diagnosis.mismatch import is_countable
from fabricwatch.events import Event, GroupStatus
from fabricwatch.state.job import Group
from fabricwatch.verdict import Evidence

Key = int | str
# When one rank finishes one of these, every rank has had what it needs to finish it too.
_MUTUAL = ("all_reduce", "allreduce", "all_gather", "allgather", "reduce_scatter", "all_to_all", "barrier")


class Position(NamedTuple):
    who: Who
    queued: int
    event: Event | None


class Lag(NamedTuple):
    description: str
    evidence: list[Evidence]


class Waits:
    def __init__(self, case: Case) -> None:
        self._case = case
        self.whom: dict[Key, Who] = {}
        self.behind: dict[Key, Lag] = {}
        self.stuck: dict[Key, Lag] = {}  # on a collective that its peers have finished
        self.waiting: set[Key] = set()
        self._alone_ahead: set[Key] = set()
        self._alone_behind: set[Key] = set()
        self._partial: list[set[Key]] = []  # the leading ranks of each group that is not all in view
        self._unlisted = False  # some of the ranks that wait are unknown
        self._timed_out = {self._key(case.who(noted.event)) for noted in case.timeouts}
        self._timed_out |= {self._key(case.who(clue.fault)) for clue in case.with_role("stuck")}
        for group in case.job.groups.values():
            self._from_calls(group)
        self._from_dumps()
        self._from_messages()
        self._from_ras()

    def _key(self, who: Who) -> Key:
        self.whom.setdefault(who.key, who)
        return who.key

    def _compare(
        self, group: str, positions: list[Position], complete: bool, what: str = "collectives"
    ) -> None:
        if not positions:
            return
        leader, least = max(positions, key=lambda p: p.queued), min(p.queued for p in positions)
        leading = {self._key(p.who) for p in positions if p.queued == leader.queued}
        if not complete and leader.queued:
            self._partial.append(leading)
        for who, count, event in positions:
            key = self._key(who)
            if count > least:
                self.waiting.add(key)
            if count < leader.queued and key not in self.behind:
                evidence = [quote(event, f"{who}: {count} {what} queued")] if event else []
                if leader.event:
                    evidence.append(quote(leader.event, f"{leader.who}: {leader.queued} {what} queued"))
                self.behind[key] = Lag(
                    f"has queued {count} {what} in {group}, its peers {leader.queued}", evidence
                )
        lagging = {p.who.key for p in positions} - leading
        if lagging and len(positions) > 2:
            self._alone_ahead |= leading if len(leading) == 1 else set()
            self._alone_behind |= lagging if len(lagging) == 1 else set()

    def _from_calls(self, group: Group) -> None:
        case, name = self._case, f"communicator {group.key}"
        whom = {rank: case.of_process(case.job.processes[m.process]) for rank, m in group.members.items()}
        counted = {}
        if is_countable(case, group) and not case.cut_short:
            # A process that prints no COLL lines at all has them switched off.
            counted = {
                rank: member
                for rank, member in group.members.items()
                if member.opened and case.prints_calls(case.job.processes[member.process])
            }
        for rank, member in group.members.items():
            if member.last and rank not in counted and group.nranks != 1:
                self._partial.append({self._key(whom[rank])})
        positions = [Position(whom[rank], m.calls, m.last or m.opened) for rank, m in counted.items()]
        self._compare(name, positions, len(counted) == group.nranks)
        for rank, member in counted.items():
            for peer in member.sent.keys() | member.received.keys():
                if (other := counted.get(peer)) is None:
                    self._partial.append({self._key(whom[rank])})
                    continue
                for mine, theirs in ((member.sent, other.received), (member.received, other.sent)):
                    ends = [
                        Position(whom[rank], mine.get(peer, 0), member.last),
                        Position(whom[peer], theirs.get(rank, 0), other.last),
                    ]
                    self._compare(name, ends, True, "transfers")

    def _by_group(self, origin: str) -> dict[str, list[GroupStatus]]:
        groups: dict[str, list[GroupStatus]] = {}
        for _, status in self._case.statuses(origin):
            groups.setdefault(status.group, []).append(status)
        return groups

    def _from_dumps(self) -> None:
        groups = self._by_group("dump")
        busy = {status.rank for statuses in groups.values() for status in statuses if status.unfinished}
        for name, statuses in groups.items():
            open_ = [s for s in statuses if any(not call.done for call in s.calls or ())]
            leader = max(open_, key=lambda status: status.enqueued or 0, default=None)
            for status in statuses:
                who = self._case.who(status)
                key = self._key(who)
                if status.unfinished:
                    self.waiting.add(key)
                # A dump shows that a rank with nothing unfinished is waiting for nobody.
                peer = leader or next((s for s in statuses if s.unfinished), None)
                queued, wanted = status.enqueued or 0, (leader.enqueued or 0) if leader else 0
                idle_peer = peer and not leader and len(statuses) == 2 and status.rank not in busy
                if peer and (queued < wanted or idle_peer) and (key not in self.behind or leader):
                    what = f"collective {queued + 1}" if status.enqueued is not None else "the call"
                    evidence = [quote(status, str(who)), quote(peer, str(self._case.who(peer)))]
                    self.behind[key] = Lag(
                        f"never made {what} that its peers in group {name} are in", evidence
                    )
            self._find_stuck(name, statuses)

    def _find_stuck(self, name: str, statuses: list[GroupStatus]) -> None:
        reached = {id(status): self._finished(status) for status in statuses}
        for status in statuses:
            oldest = next((call for call in status.calls or () if not call.done), None)
            if not oldest or not any(word in oldest.op for word in _MUTUAL):
                continue
            past = [peer for peer in statuses[:64] if reached[id(peer)] >= oldest.seq]
            if 2 * len(past) >= min(len(statuses), 64):
                who = self._case.who(status)
                evidence = [quote(status, str(who)), quote(past[0], str(self._case.who(past[0])))]
                description = (
                    f"is still on collective {oldest.seq} of group {name}, which its peers have finished"
                )
                self.stuck.setdefault(self._key(who), Lag(description, evidence))

    def _finished(self, status: GroupStatus) -> int:
        # Gloo records a collective that failed as finished.
        gave_up = self._case.who(status).key in self._timed_out and not status.unfinished
        return (status.completed or 0) - gave_up

    def _from_messages(self) -> None:
        groups = self._by_group("pytorch")
        # A dump signal gives the default group's counts only, and hides waiting in any other.
        if groups.keys() != {"0"}:
            return
        positions = [Position(self._case.who(status), status.enqueued or 0, status) for status in groups["0"]]
        self._compare("the default group", positions, True)
        self.waiting |= {self._case.who(s).key for s in groups["0"] if (s.enqueued or 0) > (s.completed or 0)}

    def _from_ras(self) -> None:
        case = self._case
        for name, statuses in self._by_group("ras").items():
            by_operation: dict[str, list[GroupStatus]] = {}
            for status in statuses:
                if status.enqueued is not None:
                    operations = list(status.counts or ())
                    by_operation.setdefault(operations[0] if len(operations) == 1 else "", []).append(status)
                elif status.condition == "unresponsive":
                    who = case.of_ras(status)
                    self.behind[self._key(who)] = Lag(
                        "does not answer RAS, and its peers do", [quote(status)]
                    )
            for reported in by_operation.values():
                self._compare_ras(name, reported)

    def _compare_ras(self, name: str, statuses: list[GroupStatus]) -> None:
        case = self._case
        positions = [
            Position(case.of_ras(s), s.enqueued or 0, s) for s in statuses if s.group_rank is not None
        ]
        # The text report lists a minority only, and gives one count for the rest.
        if rest := next((status for status in statuses if status.group_rank is None), None):
            group, listed = case.job.groups.get(name), {status.group_rank for status in statuses}
            members = [m for rank, m in group.members.items() if rank not in listed] if group else []
            whom = [case.of_process(case.job.processes[m.process]) for m in members] or [Who(None, None)]
            positions += [Position(who, rest.enqueued or 0, rest) for who in whom]
            if not members:
                self._unlisted = True
        self._compare(f"communicator {name}", positions, True)

    def roots(self) -> tuple[dict[Key, Lag], dict[Key, Lag]]:
        """The ranks proved to hold the others up, and those that only seem to."""
        if self.stuck:
            return self.stuck, {}
        waiting = self.waiting | self._timed_out | {Who(None, None).key}
        roots = {key: lag for key, lag in self.behind.items() if key not in waiting}
        doubtful = {key for leading in self._partial if leading <= roots.keys() for key in leading}
        # Dumps and PyTorch's messages show what is unfinished, so they leave no such doubt.
        doubtful -= {self._case.who(s).key for o in ("dump", "pytorch") for _, s in self._case.statuses(o)}
        if (
            self._unlisted
            and len({status.group for _, status in self._case.statuses("ras")}) > 1
            and len(roots) > 1
        ):
            doubtful = set(roots)
        proved = {key: lag for key, lag in roots.items() if key not in doubtful}
        return proved, {key: lag for key, lag in roots.items() if key in doubtful}

    def skipper(self) -> dict[Key, Lag]:
        """In a deadlock across groups, a rank that alone went past one call and on to the next."""
        keys = self._alone_ahead & self._alone_behind & self.behind.keys()
        return {key: self.behind[key] for key in keys} if len(keys) == 1 else {}
