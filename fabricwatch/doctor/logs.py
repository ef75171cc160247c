"""What the beginnings of a job's logs show about its settings."""

import os
import stat
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from fabricwatch import events as e
from fabricwatch.config import Config
from fabricwatch.doctor.findings import Check
from fabricwatch.doctor.versions import Version, parse_version
from fabricwatch.errors import FabricwatchError, reason
from fabricwatch.parsing.content import EventReader
from fabricwatch.parsing.lines.stamps import Calendar
from fabricwatch.parsing.parser import Tally
from fabricwatch.parsing.tables import Tables
from fabricwatch.sources.logs.files import FileReader
from fabricwatch.sources.logs.inflate import Damaged
from fabricwatch.sources.logs.tail_glob import Listing
from fabricwatch.text import printable
from fabricwatch.verdict import listed

MAX_FILES = 64
MAX_BYTES = 32 << 20  # shared by the files
_BLOCK = 1 << 18
_SIGNALS: dict[type[e.Event], str] = {
    e.Communicator: "set-up lines", e.Collective: "COLL lines", e.Step: "step lines",
    e.Timing: "Inspector records", e.Counter: "counters",
}  # fmt: skip


@dataclass
class Logs:
    found: int = 0
    read: int = 0
    errors: list[str] = field(default_factory=list)
    kinds: set[type[e.Event]] = field(default_factory=set)
    versions: dict[Version, str] = field(default_factory=dict)  # with a file that says so
    processes: dict[tuple[str | None, int], float] = field(
        default_factory=dict
    )  # when its log was last written
    stamped: bool = False  # NCCL's INFO lines have times
    losses: set[str] = field(default_factory=set)

    def take(self, event: e.Event, written: float) -> None:
        self.kinds.add(type(event))
        if isinstance(event, e.Setup) and event.name == "version" and (version := parse_version(event.value)):
            self.versions.setdefault(version, event.source)
        elif isinstance(event, e.Loss):
            self.losses.add(event.reason)
        if isinstance(event, (e.Communicator, e.Collective)):
            self.stamped |= event.time is not None
        if isinstance(event, (e.Communicator, e.Setup, e.Timing)) and event.pid:
            self.processes[event.host, event.pid] = written


def sample_logs(globs: Sequence[str], config: Config, tables: Tables) -> Logs:
    """The newest files, since older ones may be of another version."""
    listing, logs, files = Listing(globs), Logs(), []
    logs.errors = [f"cannot read {printable(path)}: {why}" for path, why in listing.errors.items()]
    for path in listing.paths:
        try:
            status = os.stat(path)
        except OSError as error:
            logs.errors.append(f"cannot read {printable(path)}: {reason(error)}")
            continue
        # Reading a pipe would take lines away from its reader.
        if stat.S_ISREG(status.st_mode):
            files.append((status.st_mtime, path))
        elif path in listing.named:
            logs.errors.append(f"{printable(path)} is not a regular file")
    logs.found, newest = len(files), sorted(files, reverse=True)[:MAX_FILES]
    calendar = Calendar(config.zone, time.time())
    for written, path in newest:
        reader, parser = FileReader(path), EventReader(tables, calendar, printable(path), Tally())
        left = MAX_BYTES // len(newest)
        try:
            while left > 0:
                data = reader.read(_BLOCK)
                left = left - len(data) if data and not parser.done else 0
                for event in parser.feed(data, final=not data):
                    logs.take(event, written)
            logs.read += 1
        except FabricwatchError as error:
            logs.errors.append(str(error))
        except Damaged as error:
            logs.errors.append(f"{printable(path)}: {error}")
    return logs


def log_checks(logs: Logs, given: bool) -> Iterator[Check]:
    if not given:
        yield Check(
            "logs", "note", "none given: name a job's logs to check access to them and what they hold"
        )
        return
    if logs.errors:
        yield Check("logs", "blind", listed(logs.errors, 3))
    elif not logs.found:
        yield Check("logs", "blind", "no file is there")
    if not logs.read:
        return
    files = f"the start of {logs.read} file{'s' * (logs.read > 1)}"
    files += f" (the newest of {logs.found:,})" if logs.found > MAX_FILES else ""
    if signals := [name for kind, name in _SIGNALS.items() if kind in logs.kinds]:
        yield Check("logs", "ok", f"{files}: {', '.join(signals)}")
    if not logs.kinds & {e.Communicator, e.Collective}:
        yield Check(
            "logs", "blind", f"no NCCL INFO output in {files}, so ranks are not tied to hosts or NICs"
        )
    if not logs.kinds & {e.Collective, e.Step, e.Timing}:
        yield Check(
            "logs", "blind", "no step lines, COLL lines or Inspector records seen, so nothing shows progress"
        )
    if e.Collective not in logs.kinds:
        yield Check(
            "logs", "blind", "no COLL lines seen, so a hang's culprit needs RAS or Flight Recorder dumps"
        )
    if e.Timing not in logs.kinds:
        yield Check(
            "logs",
            "blind",
            "no Inspector records seen, so without the probe stragglers and slow transfers go unseen",
        )
    if logs.losses & {"torn", "folded"}:
        yield Check("logs", "blind", "lines are torn or folded, so counts of collectives are unreliable")
