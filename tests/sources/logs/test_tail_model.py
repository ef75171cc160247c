"""Random file operations against a model of what must come out."""

import random
from collections import defaultdict

import pytest

from fabricwatch.sources.logs import tail
from fabricwatch.sources.logs.tail import Tailer
from tests.sources.logs.tail_reader import whole_lines


class World:
    """Every line names its generation (one life of a file) and its number in it."""

    def __init__(self, folder, glob, seed):
        self.folder, self.globs, self.random = folder, [str(folder / glob)], random.Random(seed)
        self.now = 0.0
        self.written = []  # lines, by generation
        self.required = {}  # for a truncated generation, how many lines were there at the last full read
        self.safe = {}
        self.current = {}
        self.unwritten = {}
        self.received = defaultdict(list)
        self.streams, self.framers = {}, {}
        self.ended = set()
        self.tailer = Tailer(self.globs, problem=lambda _: None)
        for name in ("a.log", "b.log", "c.log"):
            self.begin(name)
        self.drain()

    def begin(self, name):
        self.current[name], self.unwritten[name] = len(self.written), b""
        self.written.append(0)
        (self.folder / name).write_bytes(b"")

    def write(self, name, torn=True):
        generation, data = self.current[name], self.unwritten[name]
        for _ in range(self.random.randrange(1, 12)):
            self.written[generation] += 1
            data += b"%d %d %s.\n" % (generation, self.written[generation], b"x" * self.random.randrange(200))
        cut = len(data) - (self.random.randrange(5) if torn else 0)
        self.unwritten[name] = data[cut:]
        with open(self.folder / name, "ab") as file:
            file.write(data[:cut])

    def rotate(self, name):
        self.write(name, torn=False)
        # A file that comes and goes between two polls is beyond any poller.
        if self.current[name] not in self.safe:
            self.drain()
        (self.folder / name).rename(self.folder / f"{name}.{self.current[name]}")
        self.begin(name)

    def truncate(self, name):
        self.required[self.current[name]] = self.safe.get(self.current[name], 0)
        self.begin(name)

    def restart(self, _):
        positions = self.tailer.positions()
        self.tailer.close()
        self.tailer = Tailer(self.globs, positions, problem=lambda _: None)

    def poll(self, _=None):
        self.now += self.random.choice([1, 1, 3, 10])
        for chunk in whole_lines(self.tailer.poll(self.now), self.framers, pytest.fail):
            assert chunk.stream not in self.ended
            if chunk.last:
                self.ended.add(chunk.stream)
                continue
            assert chunk.data.endswith(b".\n")
            for expected, line in enumerate(chunk.data.splitlines(), chunk.first_line):
                generation, number = map(int, line.split()[:2])
                assert number == expected
                assert self.streams.setdefault(chunk.stream, generation) == generation
                self.received[generation].append(number)

    def drain(self, _=None):
        self.tailer.rescan()
        self.poll()
        while self.tailer.behind:
            self.poll()
        for name, generation in self.current.items():
            self.safe[generation] = self.written[generation] - bool(self.unwritten[name])


@pytest.mark.parametrize("glob", ["*.log", "*"])
@pytest.mark.parametrize("seed", range(40))
def test_every_line_arrives_once_in_order_unless_truncation_took_it(tmp_path, monkeypatch, glob, seed):
    monkeypatch.setattr(tail, "FILE_BUDGET", 700)
    world = World(tmp_path, glob, seed)
    steps = [world.write] * 5 + [world.poll] * 3 + [world.drain, world.rotate, world.truncate, world.restart]
    for _ in range(200):
        world.random.choice(steps)(world.random.choice(list(world.current)))
    for name in world.current:
        world.write(name, torn=False)
    world.drain()
    world.tailer.close()
    for generation, count in enumerate(world.written):
        received = world.received[generation]
        assert received == list(range(1, len(received) + 1))
        assert world.required.get(generation, count) <= len(received) <= count
