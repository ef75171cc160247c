"""Applies COLL records to the state.

They are nearly all of the largest logs, and a function call costs a third of what a record may. So one loop does
all that each record needs.
"""

from collections.abc import Iterator
from itertools import chain

from fabricwatch import events as e
from fabricwatch.state.call_order import KEPT, MEMBER_BITS, received_from, sent_to
from fabricwatch.state.job import WINDOW, Member, Process
from fabricwatch.state.jobs import Jobs
from fabricwatch.state.progress import RESOLUTION
from fabricwatch.state.state import State
from fabricwatch.state.timing_recorder import Moved

_TRANSFERS = frozenset({"Send", "Recv"})


class CallRecorder:
    def __init__(self, state: State, jobs: Jobs, moved: Moved) -> None:
        self._state, self._jobs, self._moved = state, jobs, moved
        self.completes = True  # whether each event is given its global rank and its communicator's id

    def record(self, first: e.Collective, events: Iterator[e.Event]) -> e.Event | None:  # noqa: C901
        """Records ``first``, and the calls that follow it. Returns the first other event, if there is one."""
        find, collective, completes, longest = (
            self._jobs.memberships.get,
            e.Collective,
            self.completes,
            2 * KEPT,
        )
        job, next_beat, count, other = None, 0.0, 0, None
        for event in chain((first,), events):
            if type(event) is not collective:
                other = event
                break
            count += 1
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
                position, window = member.calls, group.window
                member.calls, at = position + 1, position - group.base
                if at >= len(window):
                    if at == len(window):
                        window.append(event)
                        if at >= 2 * WINDOW:
                            group.forget_before(member.calls - WINDOW)
                elif at >= 0:
                    made = window[at]
                    if (
                        made.bytes != event.bytes or made.op != op or made.root != event.root
                    ) and member.opened:
                        group.disagree(position, found.rank, event)
            if len(recent) > longest:
                del recent[:-KEPT]
            if not (time := event.observed or event.time):
                found.job.progress.undated += 1
            elif time >= next_beat or found.job is not job:
                # A line that comes out of order still shows that the job is moving now.
                job, time = found.job, event.observed or max(time, self._state.now)
                next_beat = self._moved(job, "collective", time, op, event.count) + RESOLUTION
        self._state.seen["collective"] = self._state.seen.get("collective", 0) + count
        return other


def _count_transfer(member: Member, event: e.Collective) -> int:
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
