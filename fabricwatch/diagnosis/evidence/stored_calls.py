"""Decides whose counts of COLL lines compare, and hands them to the adapter.

A count accuses a rank only if no line of it was lost: its log was read from the start, has no torn, folded or
skipped lines, did not end early, and is known to be of the same communicator as its peers'.
"""

from functools import cached_property

from fabricwatch.diagnosis.evidence.adapters.counts import Caller, Counted
from fabricwatch.diagnosis.evidence.positions import Call
from fabricwatch.diagnosis.evidence.roster import Roster, Who
from fabricwatch.events import Collective
from fabricwatch.state.call_order import Line, order_by_member
from fabricwatch.state.groups import WINDOW, Dispute, Group, Member
from fabricwatch.state.job import Job
from fabricwatch.state.jobs import process_key

CUT_SHORT_CALLS = 4  # by which its peers must have gone on, before a log counts as cut short
READ_WITHIN = 2  # seconds in which a sidecar that is not behind has read a line
FIRST_CALLS = 32  # within which a rank with no COLL lines may simply not have called yet


def describe(call: Collective) -> str:
    return f"{call.op} of {call.count} {call.datatype}" + (f" from rank {call.root}" if call.root else "")


class StoredCalls:
    def __init__(self, job: Job, roster: Roster) -> None:
        self._job, self._roster = job, roster
        self._orders: dict[str, dict[int, dict[Line, tuple[int, ...]]]] = {}

    def counted(self, group: Group) -> Counted:
        countable = self.is_countable(group) and not self.cut_short
        dispute = group.dispute if countable else None
        callers = {
            rank: self._caller(rank, member, countable, dispute) for rank, member in group.members.items()
        }
        found = Counted(group.key, group.nranks, callers, group.key == self._job.world)
        if dispute:
            found.dispute, found.disputed_at = dispute.position + 1, _time_of(dispute)
        return found

    def _caller(self, rank: int, member: Member, countable: bool, dispute: Dispute | None) -> Caller:
        who, has_called = self._roster.processes[member.process].who, member.last is not None
        caller = Caller(
            who, member.last or member.opened, member.calls, member.sent, member.received, has_called
        )
        caller.counted, caller.starting = countable and self.sees_all_of(member), member.state == "starting"
        caller.order = self.order_of(member)
        if dispute and member.calls > dispute.position:
            call = dispute.others.get(rank, dispute.first)
            is_own = process_key(call.host, call.pid) == member.process
            caller.disputed = Call(describe(call), call if is_own else None)
        return caller

    def order_of(self, member: Member) -> dict[Line, tuple[int, ...]]:
        if member.process not in self._orders:
            self._orders[member.process] = order_by_member(self._job.processes[member.process].recent)
        return self._orders[member.process].get(member.number, {})

    def is_countable(self, group: Group) -> bool:
        """Says whether the group's lines were all read, and are known to be of one communicator."""
        job = self._job
        if group.identity == "none" or (
            group.identity == "guessed" and group.nranks != len(self._roster.by_rank)
        ):
            return False
        sources = {event.source for m in group.members.values() for event in (m.opened, m.last) if event}
        sources |= {job.processes[member.process].source for member in group.members.values()}
        if any(self.has_lost_lines(source) for source in sources):
            return False
        return not group.dispute or self._is_fresh(group, group.dispute)

    def has_lost_lines(self, source: str) -> bool:
        """Says whether calls may be missing from a source. A file that is cut after the job has stopped loses none."""
        loss = self._job.sources[source].loss if source in self._job.sources else None
        if loss and loss.reason == "truncated" and loss.observed:
            return self._job.progress.last > loss.observed - READ_WITHIN
        if loss and loss.reason == "unreadable":
            # Reading ends at the damage, so a timeout that was read shows that the damage came after the stop.
            return all(line.event.source != source for line in self._job.timeouts.values())
        return loss is not None

    def _is_fresh(self, group: Group, dispute: Dispute) -> bool:
        """Says whether the job stopped at a disagreement.

        A job that ran on after the ranks disagreed has merely lost a line.
        """
        least = min((member.calls for member in group.members.values() if member.opened), default=0)
        time = _time_of(dispute)
        ran_on = time and self._job.progress.last - time > self._job.few_steps
        return least <= dispute.position + WINDOW and not ran_on

    def sees_all_of(self, member: Member) -> bool:
        """Says whether a member's log was read from its start, with COLL lines on."""
        source = self._job.processes[member.process].source
        # A process that hung before its first call has only its peers' word that COLL lines are on.
        prints_calls = member.last or source in self._sources_with_calls or member.process in self._callers
        return bool(member.opened and prints_calls)

    @cached_property
    def _callers(self) -> set[str]:
        return {name for name, process in self._job.processes.items() if self._job.calls_by(process)}

    @cached_property
    def _sources_with_calls(self) -> set[str]:
        members = [member for group in self._job.groups.values() for member in group.members.values()]
        sources = {member.last.source for member in members if member.last}
        is_early = all(member.calls <= FIRST_CALLS for member in members)
        return set(self._job.sources) if sources and is_early else sources

    @cached_property
    def cut_short(self) -> Who | None:
        """A rank whose log ends early: its peers went on long after the first call that it seems to miss."""
        few_steps = self._job.few_steps
        for group in self._job.groups.values():
            members = [member for member in group.members.values() if member.opened and member.last]
            if not members or not group.window:
                continue
            least, most = min(members, key=lambda m: m.calls), max(members, key=lambda m: m.calls)
            if most.last and most.calls >= least.calls + CUT_SHORT_CALLS:
                missed = group.window[min(max(least.calls - group.base, 0), len(group.window) - 1)]
                if missed.time and (most.last.time or 0) > missed.time + few_steps:
                    return self._roster.processes[least.process].who
        return None


def _time_of(dispute: Dispute) -> float:
    return max(call.observed or call.time or 0 for call in (dispute.first, *dispute.others.values()))
