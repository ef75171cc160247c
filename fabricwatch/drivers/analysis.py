"""One pass over saved files or standard input, for every command that reads them."""

import os
import stat
import time
from collections.abc import Sequence
from pathlib import Path

from fabricwatch.config import Config
from fabricwatch.drivers.assembly import build_engine
from fabricwatch.drivers.pipe import Stream, follow
from fabricwatch.drivers.quotes import requote
from fabricwatch.drivers.replay import Replay
from fabricwatch.drivers.timeline import Emit
from fabricwatch.errors import FabricwatchError
from fabricwatch.parsing.parser import Tally
from fabricwatch.parsing.tables import Tables
from fabricwatch.verdict import Report


class Analysis:
    def __init__(self, config: Config) -> None:
        self._config, self._tables = config, Tables(config.parser_dirs)
        self.engine, self.tally = build_engine(config, self._tables), Tally()
        self._replay = Replay(config, self._tables, self.engine, self.tally)

    def read(self, paths: Sequence[Path], emit: Emit, stdin: int = 0) -> None:
        """No path, or ``-``, is standard input."""
        files = [path for path in paths if str(path) != "-"]
        try:
            streamed = not files and not stat.S_ISREG(os.fstat(stdin).st_mode)
        except OSError:
            raise FabricwatchError("standard input is closed: name a file or a folder") from None
        if streamed:
            follow(Stream(self._config, self._tables, self.engine, self.tally, emit, time.time()), stdin)
        else:
            self._replay.open(files, stdin=len(files) < len(paths) or not paths)
            self._replay.run(emit)

    @property
    def recognised(self) -> bool:
        return any(kind != "loss" for kind in self.engine.state.seen)

    def notes(self) -> list[str]:
        """What went wrong with the input itself."""
        tally, notes = self.tally, []
        if not self.recognised:
            notes.append(
                f"nothing recognised in {tally.lines:,} line{'s' * (tally.lines != 1)}, so nothing is known "
                "about any job: expected NCCL output (NCCL_DEBUG=INFO), a trainer's log, Inspector records or counters"
            )
        if bad := tally.problems.get("bad_line"):
            notes.append(f"skipped {bad:,} bad line{'s' * (bad > 1)}, the first at {tally.first_bad}")
        if count := tally.problems.get("long_line"):
            notes.append(f"cut {count:,} line{'s' * (count > 1)} at the limit of 1 MiB")
        if count := tally.problems.get("large_document"):
            notes.append(f"skipped {count:,} JSON document{'s' * (count > 1)} over the limit of 32 MiB")
        return notes + self._replay.blind_spots()

    def report(self) -> Report:
        report = self.engine.report(self.notes())
        paths = {source.name: source.reader.path for source in self._replay.inputs}
        requote(report, {name: path for name, path in paths.items() if os.path.isfile(path)})
        return report
