"""Runs rounds of pairs through the user's command, with no shell in between, and keeps each pair's output.

A log says where its sweep was sent and how its launch ended, so the folder can be judged again later.
"""

import contextlib
import os
import re
import signal
import subprocess
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from fabricwatch.accept import rounds
from fabricwatch.accept.document import Acceptance
from fabricwatch.accept.judge import outcomes
from fabricwatch.accept.rounds import Pair
from fabricwatch.baseline.launch import ending, program_name
from fabricwatch.errors import FabricwatchError, reason
from fabricwatch.events import short_host
from fabricwatch.parsing.job.nccl_tests import LAUNCH_FAILED, LAUNCHED

GRACE = 10  # seconds for a launcher to end its remote ranks, before it is killed
POLL = 0.05
_ENDINGS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
_PLACEHOLDER = re.compile(r"\{(hosts|first|second)\}")


@contextlib.contextmanager
def _signals_put_off() -> Iterator[None]:
    """Delivers an interruption after the block. Blocking the signals would also block them in the sweep."""
    held: list[int] = []
    # One that is ignored, as under nohup, must stay so, since the sweep inherits that.
    endings = [number for number in _ENDINGS if signal.getsignal(number) != signal.SIG_IGN]
    usual = {number: signal.signal(number, lambda number, _: held.append(number)) for number in endings}
    try:
        yield
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)
        for each in held[:1]:
            signal.raise_signal(each)


@dataclass
class _Run:
    process: "subprocess.Popen[bytes]"
    log: Path
    deadline: float
    failure: str | None = None

    def send(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def stop(self, why: str) -> None:
        self.failure, self.deadline = why, time.monotonic() + GRACE
        self.send(signal.SIGTERM)

    def is_over(self, timeout: float) -> bool:
        """Stops a run that is overdue, and closes the log of one that has ended."""
        if (status := self.process.poll()) is None:
            if time.monotonic() >= self.deadline and self.failure:
                self.send(signal.SIGKILL)
            elif time.monotonic() >= self.deadline:
                self.stop(f"it was stopped after {timeout:g} s")
            return False
        if self.failure:
            self.send(signal.SIGKILL)  # a wrapper can end before what it started
        if failure := self.failure or (status and f"the command {ending(status)}"):
            with self.log.open("a") as log:
                log.write(f"\n{LAUNCH_FAILED}{failure}\n")
        return True


@dataclass
class Launcher:
    command: Sequence[str]
    folder: Path
    at_once: int
    timeout: float
    tell: Callable[[str], None]

    def __post_init__(self) -> None:
        used = {name for word in self.command for name in _PLACEHOLDER.findall(word)}
        if "hosts" not in used and used != {"first", "second"}:
            raise FabricwatchError(
                "--launch needs a command with {hosts}, or {first} and {second}: "
                "--launch -- srun -N2 -w {hosts} all_gather_perf -b 1G -e 8G -f 2"
            )

    def test(self, hosts: Sequence[str], limit: int | None, judge: Callable[[], Acceptance]) -> Acceptance:
        """Runs the planned rounds, then retests each suspect beside a sound node. ``judge`` reads the folder."""
        if self.folder.is_dir() and any(any(old.iterdir()) for old in self.folder.glob("round-*/")):
            raise FabricwatchError(f"{self.folder} holds an earlier test: give --logs another folder")
        for number, pairs in enumerate(rounds.planned(hosts, limit), 1):
            self._round(f"round-{number:03}", pairs)
        acceptance, retested, number = judge(), Counter[str](), 0
        while pairs := rounds.retests(hosts, outcomes(acceptance.sweeps), retested):
            self._round(f"retest-{(number := number + 1):03}", pairs)
            acceptance = judge()
        return acceptance

    def _round(self, name: str, pairs: Sequence[Pair]) -> None:
        self.tell(f"{name}: {len(pairs):,} pair{'s' * (len(pairs) > 1)}")
        (self.folder / name).mkdir(parents=True, exist_ok=True)
        waiting, running = list(reversed(pairs)), list[_Run]()
        try:
            while waiting or running:
                while waiting and len(running) < self.at_once:
                    # A sweep that has started but is not yet listed would never be stopped.
                    with _signals_put_off():
                        running.append(self._start(self.folder / name, waiting.pop()))
                running = self._still_running(running)
        finally:
            for run in running:
                run.stop("it was interrupted")
            while running:
                running = self._still_running(running)

    def _still_running(self, runs: list[_Run]) -> list[_Run]:
        time.sleep(POLL)
        return [run for run in runs if not run.is_over(self.timeout)]

    def _start(self, folder: Path, pair: Pair) -> _Run:
        values = {"hosts": ",".join(pair), "first": pair[0], "second": pair[1]}
        words = [_PLACEHOLDER.sub(lambda found: values[found[1]], word) for word in self.command]
        names = list(map(short_host, pair))
        path = folder / f"{program_name(self.command)}.{'+'.join(names)}.log"
        with path.open("ab", buffering=0) as log:
            log.write(f"{LAUNCHED}{' '.join(names)}\n".encode())
            try:
                process = subprocess.Popen(
                    words, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
                )
            except OSError as error:
                path.unlink()
                raise FabricwatchError(f"cannot launch {words[0]}: {reason(error)}") from None
        return _Run(process, path, time.monotonic() + self.timeout)
