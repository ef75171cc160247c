"""A bar on standard error while files are read.

It is drawn between blocks by the reading thread, and never hides the cursor, so a killed command leaves
the terminal as it was. Whatever the command prints takes the bar away first.
"""

import os
import stat
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any, TextIO

from fabricwatch.sources.logs.files import FileReader

if TYPE_CHECKING:
    from rich.progress import Progress

DELAY = 1.0  # from the start, and from any output on the terminal
INTERVAL = 0.2
ERASE = "\r\x1b[K"


class _Bar:
    def __init__(self, readers: Sequence[FileReader]) -> None:
        self._readers = readers
        self._due = time.monotonic() + DELAY
        self._progress: Progress | None = None
        self._shown = False

    def advance(self) -> None:
        if (now := time.monotonic()) < self._due:
            return
        self._due = now + INTERVAL
        if _in_foreground():
            self._shown = True
            _write(f"\r{self._line()}\x1b[K")

    def give_way(self, seconds: float) -> None:
        self._due = max(self._due, time.monotonic() + seconds)
        if self._shown:
            self._shown = False
            _write(ERASE)

    def _line(self) -> str:
        progress = self._progress = self._progress or _new_progress(_size(self._readers))
        progress.update(progress.task_ids[0], completed=sum(reader.offset for reader in self._readers))
        console = progress.console
        with console.capture() as capture:
            # A line that wrapped could not be erased.
            console.print(progress.get_renderable(), width=max(1, _columns() - 1))
        return capture.get().partition("\n")[0]


def _new_progress(total: int | None) -> "Progress":
    from rich import progress as p
    from rich.console import Console

    figures = (p.TaskProgressColumn(), p.DownloadColumn(), p.TimeRemainingColumn())
    last = figures if total else (p.DownloadColumn(),)
    progress = p.Progress("Reading", p.BarColumn(), *last, console=Console(file=sys.stderr))
    progress.add_task("", total=total)
    return progress


def _size(readers: Sequence[FileReader]) -> int | None:
    """Adds up the inputs' packed sizes. Returns None if a pipe is among them."""
    sizes = [reader.size() for reader in readers]
    return None if None in sizes else sum(filter(None, sizes))


def _columns() -> int:
    with suppress(OSError):
        return os.get_terminal_size(sys.stderr.fileno()).columns or 80
    return 80


def _in_foreground() -> bool:
    """Says whether this process has the terminal.

    Behind a shell's prompt the bar would overwrite what is being typed.
    """
    with suppress(OSError):
        return os.tcgetpgrp(sys.stderr.fileno()) == os.getpgrp()
    return True


def _write(text: str) -> None:
    with suppress(OSError):
        os.write(sys.stderr.fileno(), text.encode(sys.stderr.encoding, "replace"))


@contextmanager
def _before_writes(stream: TextIO, action: Callable[[], None]) -> Iterator[None]:
    """Runs an action before each write to a stream.

    Text and bytes both pass through the buffer, whoever holds the stream.
    """
    buffer: Any = stream.buffer
    write = buffer.write

    def announced(data: bytes) -> Any:
        if data:
            action()
        return write(data)

    buffer.write = announced
    try:
        yield
    finally:
        del buffer.write


@contextmanager
def progress_bar(readers: Sequence[FileReader]) -> Iterator[Callable[[], None]]:
    """Gives a function to call after each block."""
    stderr = sys.__stderr__
    if not stderr or stderr is not sys.stderr or not stderr.isatty() or os.environ.get("TERM") == "dumb":
        yield lambda: None
        return
    bar = _Bar(readers)
    with ExitStack() as stack:
        stack.callback(bar.give_way, 0)
        stack.enter_context(_before_writes(stderr, lambda: bar.give_way(DELAY)))
        if (stdout := sys.__stdout__) and stdout.isatty():
            stack.enter_context(_before_writes(stdout, lambda: bar.give_way(DELAY)))
        elif stdout and stat.S_IFMT(os.fstat(stdout.fileno()).st_mode) in (stat.S_IFIFO, stat.S_IFSOCK):
            # The program behind the pipe may print to this terminal at any time from then on.
            stack.enter_context(_before_writes(stdout, lambda: bar.give_way(float("inf"))))
        yield bar.advance
