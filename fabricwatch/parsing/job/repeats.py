"""The short paths for lines that are like earlier ones: routine lines, and records of a known process.

They share what ``Messages`` knows of a source, and give the events that it would.
"""

from collections.abc import Callable

from msgspec.structs import replace

from fabricwatch.events import Channel, Event
from fabricwatch.parsing.job import nccl
from fabricwatch.parsing.job.calls import PlainRecord
from fabricwatch.parsing.job.heads import MAX_HEAD, Heads
from fabricwatch.parsing.job.messages import MAX_MESSAGE, Messages, best_stamp
from fabricwatch.parsing.job.nccl import Origin
from fabricwatch.parsing.job.routines import CHANNEL, Routine, Routines, has_year, starts_plainly
from fabricwatch.parsing.lines.hosts import OPENING
from fabricwatch.parsing.lines.labels import Labels
from fabricwatch.parsing.lines.stamps import Stamp, Stamps
from fabricwatch.parsing.word_index import HEX_ZEROS, ZEROS

MAX_PREFIXES = 4096

OuterStamp = Callable[[int], Stamp | None] | None  # the stamp of a line's wrapper, by the line's number
Follower = Callable[[str, int], Event | None]  # from a line and its number; None if it cannot tell


def _is_plain(message: str) -> bool:
    """Whether a record's message is nothing more."""
    if ": opCount " in message or ".cpp:" in message or '{"' in message or "x across cluster]" in message:
        return False
    return "NCCL " not in message or not nccl.LEVEL.search(message)


def _split_warning(line: str) -> tuple[str, str, str]:
    """Returns a warning's head, its place in NCCL's source and its message. The head is empty if it is unusual."""
    before, _, message = line.partition(" NCCL WARN ")
    head, _, location = before.rpartition(" ")
    return head if len(location) < MAX_HEAD and nccl.LOCATION.fullmatch(location) else "", location, message


class Repeats:
    def __init__(self, messages: Messages, routines: Routines, stamps: Stamps, source: str) -> None:
        self._messages, self._routines, self._stamps, self._source = messages, routines, stamps, source
        self._heads = Heads()
        self._prefixes: dict[str, Labels] = {}  # routine lines' labels, by their text
        # What stood before the host in the latest dated record, the source's time after it, and its stamp.
        self._dated: tuple[str, float | None, Stamp | None] = "", None, None

    # ---- Routine lines

    def skip(self, line: str) -> Labels | None:
        """Passes over a line that nothing takes an interest in. Returns None if it needs the general path."""
        messages = self._messages
        labels = messages.labels(line)
        if len(line) - len(labels.body) > MAX_HEAD or not starts_plainly(line, labels):
            return None
        if self._routines.may_matter(line, labels.body[:MAX_MESSAGE].strip()):
            return None
        messages.tasks.rank(labels)
        if has_year(labels):
            messages.unread_stamp = line
        return labels

    def line(
        self, routine: Routine, line: str, number: int, outer: OuterStamp, events: list[Event]
    ) -> bool | None:
        """Reads a line of a known shape, and says whether a row matched it.

        Returns None if its digits, or what is known of this source, make it no routine line after all.
        """
        messages, text = self._messages, line[routine.text]
        if routine.has_doubts and not self._is_routine(routine, line, text):
            return None
        if routine.is_row:
            if not (make := messages.benchmarks.row_maker()):
                return None
        elif not (make := routine.make or self._routines.follow(routine.progress, text)):
            messages.unread_stamp = line if routine.lends_year else messages.unread_stamp
            return False
        stamp = outer(number) if outer else None
        time = host = rank = None
        if routine.lends_year:
            messages.unread_stamp = ""
        elif routine.dated and messages.unread_stamp:
            messages.catch_up()
        if length := routine.labelled:
            labels = self._prefixes.get(line[:length]) or self._labels(line, length)
            host, _, rank = messages.whose(labels, messages.tasks.known_rank(labels))
            stamp = labels.stamp or stamp
        if routine.dated:
            layout = routine.stamp
            if not (layout and (layout.zoned or not stamp) and (time := self._stamps.time_in(line, layout))):
                stamp = best_stamp(self._stamps.find(line[length:]), stamp)
        if event := make(text, time or (stamp.time if stamp else None), host, self._source, number, rank):
            if messages.faults.logged and not routine.is_row:
                events += messages.faults.before(event)
            events.append(event)
        return True

    def follower(self, routine: Routine, line: str) -> Follower | None:
        """Returns a quick reader for the lines of this shape that come directly after this one.

        The given line must just have been read. Nothing that is known of the source can change between such
        lines, so only their own parts are looked at.
        """
        length, text, make = routine.labelled, routine.text, routine.make
        prefix, layout = line[:length], routine.stamp if routine.dated else None
        labels = self._prefixes.get(prefix) if prefix else Labels("", "")
        has_doubts = routine.has_doubts or routine.is_row or (routine.dated and not layout)
        if not (make and labels) or has_doubts or self._messages.faults.logged:
            return None
        host, _, rank = self._messages.whose(labels, self._messages.tasks.known_rank(labels))
        source, time_in = self._source, self._stamps.time_in

        def read(line: str, number: int) -> Event | None:
            time = None
            if line[:length] != prefix or (layout and not (time := time_in(line, layout))):
                return None
            return make(line[text], time, host, source, number, rank)

        return read

    def _is_routine(self, routine: Routine, line: str, text: str) -> bool:
        if not self._has_its_labels(routine, line):
            return False
        return not (routine.signatures and self._routines.is_a_fault(routine.signatures, text))

    def labels(self, routine: Routine, line: str) -> Labels | None:
        """Returns the labels of a line of a known shape, or None if they are not those of its shape."""
        if routine.has_doubts and not self._has_its_labels(routine, line):
            return None
        if known := self._prefixes.get(line[: routine.labelled]):
            return replace(known, body=line[routine.labelled :])
        return self._labels(line, routine.labelled)

    def _has_its_labels(self, routine: Routine, line: str) -> bool:
        messages = self._messages
        if routine.prefix_matters or routine.body_matters:
            labels = None if routine.body_matters else self._prefixes.get(line[: routine.labelled])
            if not labels or ((host := labels.host) and not (host[0].isdigit() or messages.is_a_label(host))):
                labels = self._labels(line, routine.labelled)
                if len(line) - len(labels.body) != routine.labelled:
                    return False
            if labels.task is not None:
                messages.tasks.rank(labels)
        return not (routine.first_word and messages.is_a_label(routine.first_word))

    def _labels(self, line: str, length: int) -> Labels:
        """Returns the labels of a line, and remembers them if they are as long as its routine says."""
        labels = self._messages.labels(line)
        if not labels.stamp and len(line) - len(labels.body) == length:
            if len(self._prefixes) >= MAX_PREFIXES:
                self._prefixes.clear()
            self._prefixes[line[:length]] = replace(labels, body="")
        return labels

    # ---- NCCL's records

    def remember_record(self, line: str, record: PlainRecord) -> None:
        """Learns whose records start as this line does."""
        head = line.partition(" NCCL INFO ")[0] if " NCCL INFO " in line else _split_warning(line)[0]
        if head and self._messages.hosts.is_settled(record.host):
            self._heads.remember(head, record)

    def record(self, line: str, number: int, outer: OuterStamp, events: list[Event]) -> bool:
        """Reads an INFO record of a known process. Returns False if it needs the general path."""
        head, _, message = line.partition(" NCCL INFO ")
        if not (known := self._heads.unstamped.get(head) or self._heads.find(head)):
            return False
        host, pid, width, dated = known
        messages = self._messages
        # With its level, a message's shape is that of no other line.
        shape = line[len(head) :].encode().translate(HEX_ZEROS if "0x" in message else ZEROS)
        routine = self._routines.by_shape.get(shape)
        found: list[Event] | None
        if routine and routine.is_idle:
            found = None
        elif routine is CHANNEL:
            to = nccl.channel(message)
            found = [Channel(None, host, self._source, number, pid, *to)] if to else None
        elif _is_plain(message):
            found = messages.message(message, "INFO", Origin(None, host, self._source, number), pid, "")
            if pid and (opening := OPENING.match(message)):
                messages.hosts.note_opening(host, pid, opening[0])
            elif not routine:
                self._routines.learn_record(shape, message)
        else:
            return False
        messages.last_host = host
        if found:
            if dated or outer:
                self._date(found, head[:-width] if dated else "", outer(number) if outer else None)
            events += found
        elif dated:
            messages.unread_stamp = head
        return True

    def warning(self, line: str, number: int, outer: OuterStamp, events: list[Event]) -> bool:
        """Reads a WARN record of a known process. Returns False if it needs the general path."""
        head, location, message = _split_warning(line)
        if not (known := self._heads.unstamped.get(head) or self._heads.find(head)) or not _is_plain(message):
            return False
        host, pid, width, dated = known
        if pid and (opening := OPENING.match(message)):
            self._messages.hosts.note_opening(host, pid, opening[0])
        found = self._messages.message(
            message, "WARN", Origin(None, host, self._source, number), pid, location
        )
        self._messages.last_host = host
        self._date(found, head[:-width] if dated else "", outer(number) if outer else None)
        events += found
        return True

    def _date(self, events: list[Event], lead: str, stamp: Stamp | None) -> None:
        """Gives a record's events their time, from the text before its host or else from its wrapper's stamp."""
        if lead and stamp:
            stamp = self._messages.record_stamp(lead, stamp)[0]
        elif lead:
            self._messages.catch_up()
            # Records come in bursts, whose stamps are often the same.
            if self._dated[:2] != (lead, self._stamps.latest):
                stamp = self._messages.record_stamp(lead, None)[0]
                self._dated = lead, self._stamps.latest, stamp
            stamp = self._dated[2]
        if stamp:
            for event in events:
                event.time = stamp.time
