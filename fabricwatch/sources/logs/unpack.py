"""Turns the files that were handed over into plain logs and dumps, each with its oldest line first.

An archive or an export becomes a folder of files, named as in ``logs.tar.gz/job/rank0.log``. A replay reads all
files side by side, and these can only be read from start to end, so what they hold is copied to a scratch
folder first. A file that is of no use gets a reader that only says why.
"""

import os
import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import tzinfo
from typing import TYPE_CHECKING, NamedTuple

from fabricwatch.errors import FabricwatchError
from fabricwatch.parsing.exports.layouts import layout_of
from fabricwatch.parsing.exports.records import line_record
from fabricwatch.parsing.forms import BINARY, DUMP, GZIP, HEAD, PROBE, TAR, TEXT, TRACE, ZIP, Form, form_of
from fabricwatch.parsing.lines.order import is_newest_first
from fabricwatch.parsing.lines.stamps import Calendar
from fabricwatch.sources.logs.backwards import backwards
from fabricwatch.sources.logs.files import FileReader, InnerReader, SkippedFile, Unreadable
from fabricwatch.sources.logs.inflate import COMPRESSIONS, Damaged
from fabricwatch.sources.logs.scratch import Scratch
from fabricwatch.text import decode

if TYPE_CHECKING:
    from fabricwatch.sources.logs.archives import Member

MAX_NESTING = 4  # archives and compression inside one another
MAX_MEMBERS = 20_000
MAX_STREAMED = 2  # files of xz, bzip2 or zstd that are read in place: each can hold tens of MiB meanwhile
SAMPLE = 2 * HEAD  # from each end of a log, to tell its order


class Input(NamedTuple):
    reader: FileReader
    name: str
    named: bool  # whether the user gave this very file
    family: int | None = None  # in a folder of many jobs, the same for the files that are known to be of one


def unpack(files: Iterable[Input], zone: tzinfo | None) -> list[Input]:
    """Raises FabricwatchError for a file that was named and cannot be read at all."""
    unpacker, waiting = _Unpacker(zone), deque(files)
    inputs: list[Input] = []
    is_alone = len(waiting) == 1
    # A reader holds the head that was looked at, so each is let go of at once.
    while waiting:
        found = unpacker.open(waiting.popleft())
        first = found[0].reader
        # A shell's * names the checkpoints too, so those are an error only by themselves.
        is_refused = isinstance(first, SkippedFile) and (not first.is_binary or is_alone)
        if found[0].named and len(found) == 1 and is_refused:
            raise FabricwatchError(f"cannot read {found[0].name}: {first.ends_in}")
        inputs += found
    return _fold_binaries(inputs)


def needs_unpacking(head: bytes, zone: tzinfo | None) -> bool:
    """Whether a pipe with this head cannot be read line by line as it comes."""
    if form_of(head) not in (TEXT, BINARY):
        return True
    text = decode(head)
    if not layout_of(text):
        return is_newest_first(text, Calendar(zone, time.time()))
    # JSON Lines can be unwrapped as they come, as from 'journalctl -f', unless the newest is first.
    times = [
        record.time.timestamp() for record in map(line_record, text.split("\n")) if record and record.time
    ]
    return not times or times[0] > times[-1]


def _fold_binaries(inputs: list[Input]) -> list[Input]:
    """Leaves one file of each binary form to speak for all, since a checkpoint can have thousands of shards."""
    binaries = [
        file.reader for file in inputs if isinstance(file.reader, SkippedFile) and file.reader.is_binary
    ]
    counts = Counter(reader.ends_in for reader in binaries)
    firsts = {reader.ends_in: reader for reader in reversed(binaries)}
    for form, reader in firsts.items():
        if counts[form] > 1:
            reader.ends_in = f"{form}, and {counts[form] - 1:,} more like it"
    others = set(binaries) - set(firsts.values())
    return [file for file in inputs if file.reader not in others]


class _Unpacker:
    def __init__(self, zone: tzinfo | None) -> None:
        self._calendar = Calendar(zone, time.time())
        self._scratch = Scratch()
        self._streamed = self._members = 0

    def open(self, file: Input) -> list[Input]:
        """Gives at least one input."""
        self._members = 0
        try:
            found = dict(self._contents(file.reader, file.name, 0))  # as in unpacking, a later namesake wins
        except Unreadable as error:
            found = {file.name: SkippedFile(file.reader.path, error.why)}
        return [Input(reader, name, file.named and name == file.name) for name, reader in found.items()]

    def _contents(self, reader: FileReader, name: str, depth: int) -> Iterator[tuple[str, FileReader]]:
        head = reader.peek(SAMPLE)
        form, count = form_of(head), 0
        if form.kind == "binary":
            yield name, SkippedFile(reader.path, form.name, is_binary=True)
            return
        try:
            for inner in self._by_form(reader, name, form, depth):
                count += 1
                yield inner
            if not count:
                raise Damaged(f"{form.name} that holds no file")
        except Damaged as error:
            yield name, SkippedFile(reader.path, f"the rest, since {error}" if count else str(error))

    def _by_form(
        self, reader: FileReader, name: str, form: Form, depth: int
    ) -> Iterator[tuple[str, FileReader]]:
        if form in (DUMP, TRACE, PROBE):
            yield name, self._lasting(reader)
        elif form is TEXT or form.kind == "export":
            yield from self._text(reader, name)
        elif form not in (TAR, ZIP, *COMPRESSIONS):
            raise Damaged(f"{form.name}: unpack it first")
        elif depth >= MAX_NESTING:
            raise Damaged(f"{form.name} is nested past the limit of {MAX_NESTING} levels")
        elif form in COMPRESSIONS:
            yield from self._contents(InnerReader(reader.read, reader), name, depth + 1)
        else:
            yield from self._archive(reader, name, form, depth)

    def _text(self, reader: FileReader, name: str) -> Iterator[tuple[str, FileReader]]:
        head = reader.peek(SAMPLE)
        if layout := layout_of(decode(head[:HEAD])):
            if layout.kind == "unread":
                raise Damaged(layout.name)
            from fabricwatch.sources.logs.exports import split_export

            for log, stream in split_export(reader, layout, self._calendar.zone, self._scratch):
                yield f"{name}/{stream}", log
            return
        reader = self._lasting(reader)
        reader.is_text = True
        tail = (reader.reopen() or reader).tail(SAMPLE, after=SAMPLE) if len(head) == SAMPLE else b""
        # The lines that the two cuts tore are left out.
        sample = (
            decode(head).rpartition("\n")[0] + "\n" + decode(tail).partition("\n")[2]
            if tail
            else decode(head)
        )
        yield name, backwards(reader, self._scratch) if is_newest_first(sample, self._calendar) else reader

    def _lasting(self, reader: FileReader) -> FileReader:
        """Gives a reader from the start that can wait its turn among thousands."""
        is_heavy = reader.compression not in (None, GZIP)
        self._streamed += is_heavy
        if isinstance(reader, InnerReader) or (is_heavy and self._streamed > MAX_STREAMED):
            return self._copy(reader)
        return reader.reopen() or reader

    def _copy(self, reader: FileReader) -> FileReader:
        copy = self._scratch.keep(reader.blocks())
        # A stamp without a year takes it from when its file was written.
        with suppress(OSError, OverflowError, ValueError):
            os.utime(copy.path, (reader.mtime(),) * 2)
        return copy

    def _archive(
        self, reader: FileReader, name: str, form: Form, depth: int
    ) -> Iterator[tuple[str, FileReader]]:
        for member in self._members_of(reader, form):
            self._members += 1
            if self._members > MAX_MEMBERS:
                raise Damaged(f"the archive holds more than the limit of {MAX_MEMBERS:,} files")
            inner = InnerReader(member.read, reader, member.mtime)
            yield from self._contents(inner, f"{name}/{member.name}", depth + 1)
            if reader.expansion.exceeded:
                raise Damaged(reader.expansion.exceeded)

    def _members_of(self, reader: FileReader, form: Form) -> Iterator["Member"]:
        from fabricwatch.sources.logs.archives import tar_members, zip_members

        if form is TAR:
            return tar_members(reader)
        if reader.is_plain_file():
            return zip_members(reader.path, reader.expansion, is_outermost=True)
        # A zip archive's directory is at its end.
        copy = self._scratch.keep(reader.blocks())
        if copy.ends_in:
            raise Damaged(copy.ends_in)
        return zip_members(copy.path, reader.expansion, is_outermost=False)
