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
USAGE_ERROR = 2
PATIENCE = 30.0  # seconds for which a stuck analysis may hold up the end of the pipeline
_DROPPED = (
    b'\n{"kind":"loss","time":null,"host":null,"source":"<stdin>","line":0,"reason":"torn",'
    b'"text":"the analysis fell behind, and lines were passed on unread"}\n'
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
    return _reap(child, PATIENCE if _forward(writer) else 0)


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


def _forward(analysis: int) -> bool:
    """Copies the input to the output and to the analysis, until it ends. False if the analysis got stuck."""
    # A file can wait for the analysis. A job's pipe must not.
    from_file = stat.S_ISREG(os.fstat(0).st_mode)
    backlog = _Backlog(analysis)
    passing, reading, stuck = True, True, False
    while reading or backlog:
        wanted = [0] if reading and not (from_file and backlog) else []
        readable, writable, _ = select.select(
            wanted, [analysis] if backlog else [], [], None if wanted else PATIENCE
        )
        if not readable and not writable:
            stuck = True
            backlog.give_up()
        data = _read() if readable else None
        if data:
            passing = passing and _write(data)
            backlog.add(data)
        elif data is not None:
            # Whoever reads our output sees its end now, and not when the analysis is done.
            reading = False
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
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


def _write(data: bytes) -> bool:
    """Passes data on.

    Returns false once nothing more can be written. The input is then drained all the same.
    """
    view = memoryview(data)
    while view:
        try:
            view = view[os.write(1, view) :]
        except BlockingIOError:
            select.select([], [1], [])
        except OSError as error:
            if not isinstance(error, BrokenPipeError):
                _say(f"cannot write the output: {error.strerror}")
            return False
    return True
