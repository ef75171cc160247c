"""A tailer with a clock of its own, for tests."""

import msgspec

from fabricwatch.parsing.lines.framing import Framer
from fabricwatch.sources.logs.tail import Position, Tailer


def numbered(start, stop, word="line"):
    return b"".join(b"%s %d of the log\n" % (word.encode(), n) for n in range(start, stop))


def append(path, data):
    with open(path, "ab") as file:
        file.write(data)


def whole_lines(chunks, framers, problem):
    """The chunks as a parser sees them. ``framers`` keeps each stream's unfinished line."""
    framed = []
    for chunk in chunks:
        data = framers.setdefault(chunk.stream, Framer(problem)).feed(chunk.data, chunk.last).encode()
        if data or chunk.last:
            framed.append(msgspec.structs.replace(chunk, data=data))
    return framed


class Reader:
    def __init__(self, globs, exclude):
        self.globs, self.exclude, self.now, self.problems = globs, exclude, 0.0, []
        self.tailer = Tailer(globs, exclude=exclude, problem=self.problems.append)
        self.framers = {}

    def poll(self, after=0.25):
        self.now += after
        return whole_lines(self.tailer.poll(self.now), self.framers, self.problems.append)

    def read(self, after=0.25):
        chunks = self.poll(after)
        while self.tailer.behind:
            chunks += self.poll(0)
        return b"".join(chunk.data for chunk in chunks)

    def restart(self):
        saved = msgspec.json.decode(msgspec.json.encode(self.tailer.positions()), type=list[Position])
        self.tailer.close()
        self.tailer = Tailer(self.globs, saved, exclude=self.exclude, problem=self.problems.append)
