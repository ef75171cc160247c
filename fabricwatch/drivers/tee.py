"""``--tee``: passes the input on in a process that does nothing else.

The analysis runs in a child. If it falls behind it loses lines, and if it dies the job never notices.
"""

import contextlib
import fcntl
import os
import select
import signal
import stat
import sys
import time
from collections import deque
from collections.abc import Callable

from fabricwatch.errors import FabricwatchError

BLOCK = 1 << 20
MAX_BEHIND = 32 << 20
MAX_WAITING = 32 << 20  # for the output
RETRY_AFTER = 0.25
LAST_CHANCE = 10.0  # seconds for which a full disk may hold up the end of the pipeline
USAGE_ERROR = 2
PATIENCE = 30.0  # seconds for which a stuck analysis may hold up the end of the pipeline
_DROPPED = (
    b'\n{"kind":"loss","time":null,"host":null,"source":"<stdin>","line":0,"reason":"torn",'
    b'"text":"the analysis fell behind, and lines were passed on unread"}\n'
)
_GAP = (
    b'\n{"kind":"loss","time":null,"host":null,"source":"","line":0,"reason":"torn",'
    b'"text":"fabricwatch lost lines here, since its output could not be written"}\n'
)


def tee(analyse: Callable[[int], int]) -> int:
    """Passes the input on, while a child analyses it.

    ``analyse`` reads the descriptor it is given, and returns the exit status.
    """
    if sys.stdin is None:
        raise FabricwatchError("standard input is closed")
    reader, writer = os.pipe()
    for descriptor in (0, writer):
        with contextlib.suppress(OSError, AttributeError):
            fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, BLOCK)
    if not os.isatty(0):
        # The job gets these too, and may have a checkpoint to log before it stops.
        for number in (signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, signal.SIG_IGN)
    if not (child := os.fork()):
        os.close(writer)
        null = os.open(os.devnull, os.O_RDWR)
        os.dup2(null, 0)
        os.dup2(null, 1)
        os.nice(10)
        status = analyse(reader)
        sys.stderr.flush()
        os._exit(status)
    os.close(reader)
    signal.signal(signal.SIGTERM, _hand_over)
    output = _Output()
    status = _reap(child, PATIENCE if _forward(writer, output) else 0)
    if output.lost:
        _say(
            f"{output.lost:,} bytes of the input were lost, since the output could not be written: {output.failure}"
        )
    return USAGE_ERROR if output.lost else status


def _reap(child: int, patience: float) -> int:
    deadline = time.monotonic() + patience
    try:
        while not (ended := os.waitpid(child, os.WNOHANG))[0]:
            if time.monotonic() >= deadline:
                os.kill(child, signal.SIGKILL)
                _say("the analysis was stuck, and was ended")
                return 0
            time.sleep(0.01)
    except ChildProcessError:
        return 0
    if (status := os.waitstatus_to_exitcode(ended[1])) < 0:
        _say(f"the analysis was ended by signal {-status}, and the rest was passed on unread")
    return USAGE_ERROR if status == USAGE_ERROR else 0


def _say(message: str) -> None:
    """Writes a message to standard error, if that takes no waiting. Standard error may be what is stuck."""
    with contextlib.suppress(OSError):
        if select.select([], [2], [], 0)[1]:
            os.write(2, f"fabricwatch: {message}\n".encode())


def _hand_over(*_: object) -> None:
    """Ends this process, as a signal asked. A copy keeps the pipe drained until the job closes it."""
    if os.fork():
        os._exit(0)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


class _Backlog:
    """What the analysis has yet to be sent. Past ``MAX_BEHIND``, a note of the loss stands in for the input."""

    def __init__(self, pipe: int) -> None:
        os.set_blocking(pipe, False)
        self._pipe = pipe
        self._blocks: deque[bytes] = deque()
        self._size = 0
        self._wanted = True

    def __bool__(self) -> bool:
        return bool(self._blocks)

    def add(self, data: bytes) -> None:
        if not self._wanted:
            return
        if self._size >= MAX_BEHIND:
            if self._blocks[-1] is _DROPPED:
                return
            data = _DROPPED
        self._blocks.append(data)
        self._size += len(data)

    def send(self) -> None:
        """Writes as much of the first block as the pipe takes without waiting."""
        try:
            sent = os.write(self._pipe, self._blocks[0])
        except BlockingIOError:
            return
        except OSError:
            self.give_up()
            return
        self._size -= sent
        if rest := self._blocks.popleft()[sent:]:
            self._blocks.appendleft(rest)

    def give_up(self) -> None:
        self._wanted = False
        self._blocks.clear()


class _Output:
    """Standard output. While it cannot be written, as on a full disk, the input waits here and not in the job."""

    def __init__(self) -> None:
        self._blocks: deque[memoryview] = deque()
        self._size = 0
        self._has_reader = True
        self._has_gap = False  # at the end of the blocks
        self.failure: str | None = None  # the latest
        self.lost = 0  # bytes

    def __bool__(self) -> bool:
        return bool(self._blocks)

    def add(self, data: bytes) -> None:
        if not self._has_reader:
            return
        if self._size >= MAX_WAITING:
            self.lost += len(data)
            data, self._has_gap = b"" if self._has_gap else _GAP, True
        else:
            self._has_gap = False
        if data:
            self._blocks.append(memoryview(data))
            self._size += len(data)

    def flush(self) -> None:
        """Writes all that waits, or as much as can be written now."""
        while self._blocks:
            try:
                sent = os.write(1, self._blocks[0])
            except BlockingIOError:
                select.select([], [1], [])
            except BrokenPipeError:
                self._has_reader = False
                self._blocks.clear()
            except OSError as error:
                if not self.failure:
                    _say(f"cannot write the output, and will keep trying: {error.strerror}")
                self.failure = error.strerror
                return
            else:
                self._size -= sent
                if rest := self._blocks.popleft()[sent:]:
                    self._blocks.appendleft(rest)

    def close(self) -> None:
        """Ends the output, after a last chance for what waits. Its reader sees the end now, not after the analysis."""
        deadline = time.monotonic() + LAST_CHANCE
        while self and time.monotonic() < deadline:
            time.sleep(RETRY_AFTER)
            self.flush()
        self.lost += sum(len(block) for block in self._blocks if block.obj is not _GAP)
        self._blocks.clear()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def _forward(analysis: int, output: _Output) -> bool:
    """Copies the input to the output and to the analysis, until it ends. False if the analysis got stuck."""
    # A file can wait for the analysis. A job's pipe must not.
    from_file = stat.S_ISREG(os.fstat(0).st_mode)
    backlog = _Backlog(analysis)
    reading, stuck = True, False
    while reading or backlog:
        wanted = [0] if reading and not (from_file and backlog) else []
        timeout = PATIENCE if not wanted else RETRY_AFTER if output else None
        readable, writable, _ = select.select(wanted, [analysis] if backlog else [], [], timeout)
        if not (wanted or writable):
            stuck = True
            backlog.give_up()
        # What waits goes first, which makes room for what is new.
        output.flush()
        data = _read() if readable else None
        if data:
            output.add(data)
            output.flush()
            backlog.add(data)
        elif data is not None:
            reading = False
            output.close()
        if writable:
            backlog.send()
    os.close(analysis)
    return not stuck


def _read() -> bytes | None:
    """Returns the next block of input: empty at its end, and None if there is none yet."""
    try:
        return os.read(0, BLOCK)
    except BlockingIOError:
        return None
    except OSError:
        return b""
