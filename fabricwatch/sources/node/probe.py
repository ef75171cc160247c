"""Follows the files that the probe writes on this node.

They are read with system calls and never mapped, so that nothing which happens to a file can fault this process.
A writer holds a lock on its file, which shows that it lives, whatever container it is in.
"""

import contextlib
import fcntl
import os
import stat
import struct
import time
from collections.abc import Iterator, Mapping
from operator import attrgetter
from pathlib import Path

from msgspec.structs import replace

from fabricwatch import events as e
from fabricwatch.errors import FabricwatchError, reason
from fabricwatch.parsing.job import probe_file as layout
from fabricwatch.parsing.job.probe_file import Header, ProbeFile

SUFFIX = ".probe"
MAX_FOLLOWED = 256
AT_REST = 2  # seconds without a change, after which the signatures of a process's calls are read too
KEPT = 3600  # seconds for which a dead process's file is left for a postmortem
HISTORY = 60  # seconds; the timings of a process that was over that long before it was found are not read
RETRY_AFTER = 10  # seconds, for a file that could not be used

_LOCK = struct.Struct("hhqqi4x")
_READING = os.O_RDONLY | os.O_NONBLOCK | os.O_CLOEXEC


def _condition(descriptor: int) -> e.ProcessCondition:
    """Says what has become of a file's writer."""
    answer = fcntl.fcntl(descriptor, fcntl.F_GETLK, _LOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, 0, 0, 0))
    kind, _, _, _, pid = _LOCK.unpack(answer)
    if kind == fcntl.F_UNLCK:
        return "gone"
    try:
        state = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2][:1]
    except OSError:
        return "alive"  # its pid is not in view
    return "stopped" if state in (b"T", b"t") else "running"


def add_what_the_node_shows(path: str, sample: e.Probe) -> None:
    """Completes the sample of a file that was given as saved, if it is the original. Its writer may still live."""
    with contextlib.suppress(OSError), open(os.open(path, _READING), "rb") as file:
        if os.fstat(file.fileno()).st_ino == sample.file_id:
            sample.condition = _condition(file.fileno())
            if sample.condition != "gone":
                sample.time = max(sample.moved_at, time.time())


def mark_unread(sample: e.Probe) -> e.Probe:
    """Empties a sample that is out of date, so that its process is not taken to have stopped there."""
    sample.condition, sample.communicators, sample.skipped = None, [], sample.skipped | {"unread": 1}
    return sample


class _Followed:
    """One file. Its descriptor stays open, so it does not matter if someone removes the file."""

    def __init__(self, path: str, taken: int | None) -> None:
        self.descriptor = os.open(path, _READING | os.O_NOFOLLOW)
        self.file, self.lost, self.is_original = ProbeFile(path), 0, False
        self._taken = taken  # the serial number of the last record that was dealt with
        self._last_finish = self._changed_at = 0.0
        self._seen: object = None
        self.latest: e.Probe | None = None
        self._is_told_in_full = False

    def read(self, now: float) -> tuple[list[e.Timing], e.Probe | None]:
        """Returns the new records, and a sample if anything has changed. Raises ValueError or OSError."""
        status = os.fstat(self.descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise ValueError("not a probe file")
        # This comes first, so that the last read has all that the process wrote.
        condition = _condition(self.descriptor)
        data = os.pread(self.descriptor, layout.CALLS_AT, 0)
        header = layout.header_of(data, status.st_size if len(data) == layout.CALLS_AT else len(data))
        self.is_original = header.inode == status.st_ino
        self.file.read_index(data)
        if self._taken is None and condition == "gone" and now - header.active_at > HISTORY:
            self._taken = header.finished
        timings = self._timings(header)
        sample = self.file.sample(header, data, self._last_finish)
        if (seen := _without_waits(sample, condition)) != self._seen:
            self._seen, self._changed_at, self._is_told_in_full = seen, now, False
        elif self._is_told_in_full or now - self._changed_at < AT_REST:
            return timings, None
        if condition == "gone" or now - self._changed_at >= AT_REST:
            sample = self.file.sample(
                header, os.pread(self.descriptor, layout.RECORDS_AT, 0), self._last_finish
            )
            self._is_told_in_full = True
        sample.time, sample.line, sample.condition = now, self._taken or 0, condition
        sample.skipped |= {"records": self.lost} if self.lost else {}
        self.latest = sample
        return timings, sample

    def _timings(self, header: Header) -> list[e.Timing]:
        # What was overwritten before the watch began is no loss of this reader's.
        oldest = max(0, header.finished - layout.RECORDS)
        taken = oldest if self._taken is None else min(self._taken, header.finished)
        start = max(taken, oldest)
        at, count = start % layout.RECORDS, header.finished - start
        before_wrap = min(count, layout.RECORDS - at)
        records = self._records(at, before_wrap) + self._records(0, count - before_wrap)
        found = [t for t in self.file.timings(header, records, start + 1) if t.line <= header.finished]
        # The latest records may be half written. They are tried again, unless the process has moved on.
        self._taken = found[-1].line if found else start
        self.lost += self._taken - taken - len(found)
        self._last_finish = found[-1].time or 0 if found else self._last_finish
        return found

    def _records(self, first: int, count: int) -> bytes:
        size = count * layout.RECORD_SIZE
        return os.pread(self.descriptor, size, layout.RECORDS_AT + first * layout.RECORD_SIZE).ljust(
            size, b"\0"
        )


def _without_waits(sample: e.Probe, condition: e.ProcessCondition) -> object:
    """Returns what counts as a change. The time that a chunk has waited goes on growing in a hang."""
    return condition, sample.moved_at, sample.skipped.copy(), [
        (c.comm_id, c.closed, c.collectives, c.sends, c.receives, sum([x.posted + x.ready + x.done for x in c.connections]))
        for c in sample.communicators
    ]  # fmt: skip


class ProbeFolder:
    """``taken`` gives, for the files that were being followed before a restart, the last record that was read."""

    def __init__(self, folder: Path, taken: Mapping[str, int]) -> None:
        self.folder, self.lost = folder, 0
        self._taken = dict(taken)
        self._open: dict[str, _Followed] = {}
        self._dead: dict[str, tuple[float, bool]] = {}  # since when, and whether it is the original
        self._unusable: dict[str, tuple[float, str]] = {}  # when it was tried, and what is wrong

    def poll(self, now: float) -> list[e.Event]:
        """Returns what is new. Raises FabricwatchError if the folder cannot be listed."""
        self._look_for_files(now)
        timings: list[e.Timing] = []
        samples: list[e.Probe] = []
        told = {path for path, followed in self._open.items() if followed.latest}
        for path, followed in list(self._open.items()):
            lost = followed.lost
            try:
                new, sample = followed.read(now)
            except (OSError, ValueError) as error:
                self._unusable[path] = now, reason(error)
                os.close(self._open.pop(path).descriptor)
                if followed.latest:
                    samples.append(mark_unread(replace(followed.latest, time=now)))
                    self._taken[path] = followed.latest.line
                continue
            timings += new
            samples += [sample] if sample else []
            self.lost += followed.lost - lost
            if sample and sample.condition == "gone":
                self._dead[path] = now, followed.is_original
                os.close(self._open.pop(path).descriptor)
        # A job ends with its last live process, so the living must be known before the dead.
        living, dead = ([s for s in samples if (s.condition == "gone") is gone] for gone in (False, True))
        events: list[e.Event] = [*living, *sorted(timings, key=attrgetter("time")), *dead]
        superseded = self._earlier_runs(dead) - told
        return [event for event in events if event.source not in superseded] if superseded else events

    def _earlier_runs(self, dead: list[e.Probe]) -> set[str]:
        """Finds the files of dead processes whose name and pid a later one has, as when a container restarts."""
        every = [*dead, *filter(None, (followed.latest for followed in self._open.values()))]
        latest = {(s.host, s.pid): s for s in sorted(every, key=attrgetter("moved_at"))}
        return {sample.source for sample in dead if latest[sample.host, sample.pid] is not sample}

    def _look_for_files(self, now: float) -> None:
        try:
            names = [name for name in os.listdir(self.folder) if name.endswith(SUFFIX) and name[0] != "."]
        except OSError as error:
            if self._open:
                return  # running jobs go on writing to their files
            raise FabricwatchError(f"cannot list {self.folder}: {reason(error)}") from None
        paths = {os.path.join(self.folder, name) for name in names}
        self._dead = {path: facts for path, facts in self._dead.items() if path in paths}
        self._unusable = {path: facts for path, facts in self._unusable.items() if path in paths}
        for path, (since, is_original) in self._dead.items():
            if is_original and now - since > KEPT:
                self._dead[path] = since, False
                # If another user owns it, that user's next job removes it.
                with contextlib.suppress(OSError):
                    os.unlink(path)
        waiting = {path for path, (tried, _) in self._unusable.items() if 0 <= now - tried < RETRY_AFTER}
        for path in sorted(paths - self._open.keys() - self._dead.keys() - waiting):
            try:
                if len(self._open) >= MAX_FOLLOWED:
                    raise ValueError(f"past the limit of {MAX_FOLLOWED} probe files")
                self._open[path] = _Followed(path, self._taken.pop(path, None))
                self._unusable.pop(path, None)
            except (OSError, ValueError) as error:
                self._unusable[path] = now, reason(error)

    def blind_spots(self) -> Iterator[str]:
        unusable = sorted(self._unusable.copy().items())
        for path, (_, why) in unusable[:3]:
            yield f"skipped {path}: {why}"
        if unusable[3:]:
            yield f"skipped {len(unusable) - 3} more files in {self.folder}"

    def close(self) -> None:
        while self._open:
            os.close(self._open.popitem()[1].descriptor)
