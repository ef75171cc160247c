"""Runs player.c: one process for each rank, with a sidecar's engine reading their files on the script's clock."""

import contextlib
import math
import subprocess
from collections import deque
from itertools import count
from pathlib import Path
from typing import NamedTuple

from fabricwatch.checking import checked
from fabricwatch.config import Config
from fabricwatch.daemon.probes import dated
from fabricwatch.engine import Engine
from fabricwatch.parsing.tables import Tables
from fabricwatch.sources.node.probe import ProbeFolder

GROUP, COLLECTIVE, TRANSFER, WORK, CHUNK, KERNEL = 1, 2, 4, 8, 16, 64
INIT, INIT_V5, FINALIZE, STOP, RECORD, INVENT, FORBID_SYSTEM_CALLS = range(100, 107)
TABLES = Tables()


class Build(NamedTuple):
    player: Path
    library: Path


class Script:
    """What one rank's NCCL calls. Callbacks are played in the order of their times, and then of their writing."""

    def __init__(self, host="node-1"):
        self.host, self.lines, self._handles = host, [], count(1)

    def add(self, thread, time, verb, *values, handle=None, context=0, parent=0, op="null", datatype="null"):
        """Returns the number that stands for the handle or context which the callback gives."""
        handle = next(self._handles) if handle is None else handle
        numbers = [
            thread,
            round(time * 1e9),
            verb,
            handle,
            context,
            parent,
            *values,
            *[0] * (4 - len(values)),
        ]
        self.lines.append((time, f"{' '.join(map(str, numbers))} {op} {datatype}\n"))
        return handle

    def call(self, time, comm, op="AllReduce", size=1024, seq=0, thread=0):
        """Queues a collective of one channel."""
        return self.add(thread, time, COLLECTIVE, size, 0, 1, seq, context=comm, op=op, datatype="ncclInt8")

    def kernel(self, start, end, comm, call, channel=0, thread=1):
        kernel = self.add(thread, start, KERNEL, channel, round(start * 1e9), context=comm, parent=call)
        if end is not None:
            self.add(thread, end, RECORD, 22, round(end * 1e9), handle=kernel)
            self.add(thread, end, STOP, handle=kernel)


class Player:
    def __init__(self, build, folder, script, **options):
        self.script, self.mask, self.errors = script, None, None
        self.process = subprocess.Popen(
            [*build, script.host], env={"FABRICWATCH_PROBE_DIR": str(folder)}, text=True, stdin=subprocess.PIPE,
            stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options,
        )  # fmt: skip
        self._unplayed = deque()

    def __enter__(self):
        return self

    def __exit__(self, error, *_):
        if error:
            self.process.kill()
        if self.errors is None:
            self.errors = self.process.communicate()[1]
        assert self.process.returncode <= 0, self.errors
        assert "Sanitizer" not in self.errors, self.errors

    def send(self, until=math.inf):
        self._unplayed += sorted(self.script.lines, key=lambda line: line[0])
        self.script.lines, texts = [], []
        while self._unplayed and self._unplayed[0][0] <= until:
            texts.append(self._unplayed.popleft()[1])
        if texts:
            self.process.stdin.write("".join(texts) + "\n")
            self.process.stdin.flush()
        return len(texts)

    def wait(self, sent):
        """Returns once the callbacks that were sent have all returned success."""
        if sent:
            answer = self.process.stdout.readline().split()
            assert answer, self.process.stderr.read()
            played, self.mask = map(int, answer)
            assert played == sent

    def play(self, until=math.inf):
        self.wait(self.send(until))

    def leave(self):
        self.errors = self.process.communicate()[1]


class Sidecar:
    """The daemon's reader and engine, without its threads."""

    def __init__(self, folder, start, config=None):
        self.reader, self.engine = ProbeFolder(folder, {}), Engine(config or Config(), TABLES)
        self.engine.sight.watching_since = start
        self.events, self.alerts = [], []

    def advance(self, now):
        events = dated(self.reader.poll(now), now)
        self.engine.feed(events)
        self.events += events
        self.alerts += [event for event in self.engine.tick(now) if hasattr(event, "severity")]

    @property
    def incidents(self):
        return self.engine.report().incidents


class Run(contextlib.ExitStack):
    """A job's ranks, played a second at a time. With ``apart``, each host has a folder and a sidecar of its own."""

    def __init__(self, build, folder, scripts, apart=False):
        super().__init__()
        self.now = self.start = math.floor(min(script.lines[0][0] for script in scripts))
        self.last = max(time for script in scripts for time, _ in script.lines)
        self.players, self.sidecars = [], {}
        for script in scripts:
            own = folder / (script.host if apart else "probe")
            if own.name not in self.sidecars:
                own.mkdir()
                config = checked(Config, {"run": {"host": own.name}})
                self.sidecars[own.name] = self.sidecar = Sidecar(own, self.start, config)
                self.callback(self.sidecar.reader.close)
            self.players.append(self.enter_context(Player(build, own, script)))

    def until(self, time):
        while self.now + 1 <= time:
            self.now += 1
            for player, sent in [(player, player.send(self.now)) for player in self.players]:
                player.wait(sent)
            for sidecar in self.sidecars.values():
                sidecar.advance(self.now)
        return self.sidecar
