"""A tailer with a clock of its own, for tests."""

import msgspec

from fabricwatch.sources.logs.tail import Position, Tailer


def numbered(start, stop, word="line"):
    return b"".join(b"%s %d of the log\n" % (word.encode(), n) for n in range(start, stop))


def append(path, data):
    with open(path, "ab") as file:
        file.write(data)


class Reader:
    def __init__(self, globs, exclude):
        self.globs, self.exclude, self.now, self.problems = globs, exclude, 0.0, []
        self.tailer = Tailer(globs, exclude=exclude, problem=self.problems.append)

    def poll(self, after=0.25):
        self.now += after
        return self.tailer.poll(self.now)

    def read(self, after=0.25):
        chunks = self.poll(after)
        while self.tailer.behind:
            chunks += self.poll(0)
        return b"".join(chunk.data for chunk in chunks)

    def restart(self):
        saved = msgspec.json.decode(msgspec.json.encode(self.tailer.positions()), type=list[Position])
        self.tailer.close()
        self.tailer = Tailer(self.globs, saved, exclude=self.exclude, problem=self.problems.append)
