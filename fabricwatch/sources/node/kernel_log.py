"""Follows this node's kernel log: ``/dev/kmsg``, a syslog file, or a FIFO that the journal is piped into."""

import errno
import os
import re
import stat
import time
from collections.abc import Callable
from pathlib import Path

from fabricwatch.errors import FabricwatchError, reason
from fabricwatch.events import KERNEL, Event, Fault
from fabricwatch.parsing.tables import Tables

BLOCK = 1 << 16  # more than any record, since /dev/kmsg refuses a read that is too short for the next
BYTES_PER_POLL = 1 << 20
LONGEST_LINE = 8192
OLDEST = 1800  # seconds; a record from before that explains no job's failure

_RECORD = re.compile(r"(?P<priority>\d{1,4}),\d+,(?P<microseconds>\d{1,18}),[^;]*;(?P<text>.*)")
_SYSLOG = re.compile(r"(?:\S+ +){1,4}kernel: (?P<text>.*)")
_OF_ANOTHER_PROGRAM = re.compile(r"(?:[A-Z][a-z]{2} +\d+ |\d{4}-\d\d-\d\dT)\d\d:")
_KILLED_IN_POD = re.compile(r"oom-kill:.*task_memcg=[^,]*pod(?P<pod>[0-9a-f_-]{32,36}).*,pid=(?P<pid>\d+)")
_FACILITIES = 8  # a priority below this is the kernel's own, which no program can write


class KernelLog:
    """Only the lines that can explain a job's failure become events."""

    def __init__(self, path: Path, host: str, tables: Tables, problem: Callable[[str], None]) -> None:
        self.path, self._problem = path, problem
        self._host, self._signatures = host, tables.signatures
        self._descriptor: int | None = None
        self._rest = b""
        self._is_history = True  # until all that was there at the first look has been read
        self._pods: dict[str, str] = {}  # of the process that the kernel is about to kill, by its pid

    def poll(self, now: float) -> list[Event]:
        """Returns what is new. Raises FabricwatchError if the log cannot be read."""
        try:
            data, is_all = self._read()
        except OSError as error:
            self.close()
            self._is_history &= error.errno != errno.ENOENT
            raise FabricwatchError(
                f"cannot read the kernel log {self.path}, so Xids and OOM kills go unseen: {reason(error)}"
            ) from None
        *lines, rest = (self._rest + data).split(b"\n")
        found = [self._event(line[:LONGEST_LINE].decode(errors="replace"), now) for line in lines]
        self._rest, self._is_history = rest[:LONGEST_LINE], self._is_history and not is_all
        return [event for event in found if event]

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _read(self) -> tuple[bytes, bool]:
        """Returns the next bytes, and whether they are all that there is for now."""
        if self._descriptor is None:
            self._descriptor = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
            # A file can hold weeks, with stamps in any zone. The device's records say how old they are.
            if self._is_history and stat.S_ISREG(os.fstat(self._descriptor).st_mode):
                os.lseek(self._descriptor, 0, os.SEEK_END)
        data = bytearray()
        while len(data) < BYTES_PER_POLL:
            try:
                block = os.read(self._descriptor, BLOCK)
            except (
                BrokenPipeError
            ):  # the ring has overwritten unread records, and goes on with the oldest left
                self._problem("truncated")
                continue
            except BlockingIOError:
                block = b""
            if not block:
                self._notice_rotation(self._descriptor)
                return bytes(data), True
            data += block
        return bytes(data), False

    def _notice_rotation(self, descriptor: int) -> None:
        opened = os.fstat(descriptor)
        if self.path.exists() and not os.path.samestat(opened, self.path.stat()):
            self.close()
        elif stat.S_ISREG(opened.st_mode) and opened.st_size < os.lseek(descriptor, 0, os.SEEK_CUR):
            os.lseek(descriptor, 0, os.SEEK_SET)

    def _event(self, line: str, now: float) -> Fault | None:
        age = 0.0
        if record := _RECORD.match(line):
            if self._is_history:
                age = max(0.0, time.monotonic() - int(record["microseconds"]) / 1e6)
            line = record["text"] if int(record["priority"]) < _FACILITIES and age < OLDEST else ""
        elif message := _SYSLOG.match(line):
            line = message["text"]
        elif _OF_ANOTHER_PROGRAM.match(line):
            return None
        if killed := _KILLED_IN_POD.search(line):
            self._pods = {killed["pid"]: killed["pod"].replace("_", "-")}
        return self._fault(line.strip(), now - age)

    def _fault(self, text: str, at: float) -> Fault | None:
        if not (found := self._signatures.match(text)):
            return None
        row, details = found[0], dict(found[1])
        pid = details.pop("pid", "")
        if row.role not in ("gpu", "host_link_down") and not (row.role == "crash" and pid):
            return None
        if pid in self._pods:
            details["pod"] = self._pods[pid]
        return Fault(
            at, self._host, KERNEL, 0, row.name, text, int(pid) if pid else None, None, details or None
        )
