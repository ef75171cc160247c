"""Applies COLL records to the state.

They are nearly all of the largest logs, and a function call costs a third of what a record may. So one loop does
all that each record needs.
"""

from collections.abc import Iterator
from itertools import chain, count

from fabricwatch import events as e
from fabricwatch.parsing.job.batches import CallBatch, Kind
from fabricwatch.state.call_order import KEPT, MEMBER_BITS, received_from, sent_to
from fabricwatch.state.groups import WINDOW, Member
from fabricwatch.state.job import Job
from fabricwatch.state.jobs import Jobs, Membership
from fabricwatch.state.processes import Process
from fabricwatch.state.progress import RESOLUTION
from fabricwatch.state.state import State
from fabricwatch.state.timing_recorder import Moved

_TRANSFERS = frozenset({"Send", "Recv"})


class CallRecorder:
    def __init__(self, state: State, jobs: Jobs, moved: Moved) -> None:
        self._state, self._jobs, self._moved = state, jobs, moved
        self.completes = True  # whether each event is given its global rank and its communicator's id

    def record(self, first: e.Collective, events: Iterator[e.Event]) -> e.Event | None:
        """Records ``first``, and the calls that follow it. Returns the first other event, if there is one."""
        find, collective, completes, longest = (
            self._jobs.memberships.get,
            e.Collective,
            self.completes,
            2 * KEPT,
        )
        job, next_beat, total, other = None, 0.0, 0, None
        for event in chain((first,), events):
            if type(event) is not collective:
                other = event
                break
            total += 1
            found = find((event.source, event.host, event.pid, event.comm)) or self._jobs.caller(event)
            process, group, member, op = found.process, found.group, found.member, event.op
            if completes:
                event.comm_id = group.key if group.identity == "printed" else event.comm_id
                event.rank = event.rank if process.several_ranks else process.rank
            if process.copies and _is_repeat(process, event.source):
                continue
            member.last, recent = event, process.recent
            if op in _TRANSFERS:
                recent.append(_count_transfer(member, event) << MEMBER_BITS | member.number)
            else:
                recent.append(member.number)
                at = member.calls - group.base
                member.calls += 1
                if 0 <= at < len(group.window):
                    made = group.window[at]
                    if made.bytes != event.bytes or made.op != op or made.root != event.root:
                        _disagree(found, event)
                elif at == len(group.window):
                    _lead(found, event)
            if len(recent) > longest:
                del recent[:-KEPT]
            if not (time := event.observed or event.time):
                found.job.progress.undated += 1
            elif time >= next_beat or found.job is not job:
                # A line that comes out of order still shows that the job is moving now.
                job, time = found.job, event.observed or max(time, self._state.now)
                next_beat = self._moved(job, "collective", time, op, event.count) + RESOLUTION
        self._state.seen["collective"] = self._state.seen.get("collective", 0) + total
        return other

    def record_batch(self, batch: CallBatch) -> None:
        """Does what ``record`` would for the batch's events, and builds only those that are kept."""
        latest, find = dict(zip(batch.kinds, count())), self._jobs.memberships.get
        places = {
            kind: found
            for kind in latest
            if (found := find((kind.source, kind.host, kind.pid, kind.comm))) and not found.process.copies
        }
        jobs = {found.job.key: found.job for found in places.values()}
        if len(places) < len(latest) or len(jobs) > 1 or (job := jobs.popitem()[1]).end or batch.observed:
            events = iter(batch.events())
            self.record(next(events), events)
            return
        _count(batch, places)
        for at in sorted(latest.values()):
            found = places[batch.kinds[at]]
            found.member.last = batch.event(at)
            if len(found.process.recent) > 2 * KEPT:
                del found.process.recent[:-KEPT]
        self._keep_time(batch, job)
        self._state.seen["collective"] = self._state.seen.get("collective", 0) + len(batch.kinds)

    def _keep_time(self, batch: CallBatch, job: Job) -> None:
        job.progress.undated += 0 if batch.times else len(batch.kinds)
        next_beat = 0.0
        for at, time in enumerate(batch.times or ()):
            if time >= next_beat:
                kind, now = batch.kinds[at], max(time, self._state.now)
                next_beat = self._moved(job, "collective", now, kind.op, kind.count) + RESOLUTION


def _count(batch: CallBatch, places: dict[Kind, Membership]) -> None:
    """Counts a batch's calls, and compares each with the one that other ranks made at its position."""
    for line, kind in enumerate(batch.kinds):
        found = places[kind]
        member, window = found.member, found.group.window
        if kind.op in _TRANSFERS:
            found.process.recent.append(_count_transfer(member, kind) << MEMBER_BITS | member.number)
            continue
        found.process.recent.append(member.number)
        at = member.calls - found.group.base
        member.calls += 1
        if 0 <= at < len(window):
            made = window[at]
            if made.bytes != kind.bytes or made.op != kind.op or made.root != kind.root:
                _disagree(found, batch.event(line))
        elif at == len(window):
            _lead(found, batch.event(line))


def _lead(place: Membership, event: e.Collective) -> None:
    """Keeps a call that is the first at its position."""
    place.group.window.append(event)
    if len(place.group.window) > 2 * WINDOW:
        place.group.forget_before(place.member.calls - WINDOW)


def _disagree(place: Membership, event: e.Collective) -> None:
    """Notes a call that is not the one that another rank made at that position."""
    if place.member.opened:
        place.group.disagree(place.member.calls - 1, place.rank, event)


def _count_transfer(member: Member, event: e.Collective | Kind) -> int:
    """Counts a Send or a Recv, and returns its line among the member's calls."""
    counts, line = (member.sent, sent_to) if event.op == "Send" else (member.received, received_from)
    counts[event.root] = counts.get(event.root, 0) + 1
    return line(event.root)


def _is_repeat(process: Process, source: str) -> bool:
    """Counts a call of a process whose log is there twice. It is new only if this copy is the one ahead."""
    ahead = max(process.copies.values())
    # A source with no Init line of its own continues the log, as after a rotation.
    given = process.copies[source] = process.copies.get(source, ahead) + 1
    return given <= ahead
