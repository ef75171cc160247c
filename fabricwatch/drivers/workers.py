"""Worker processes for large input.

They are forked, so each has the open files and the tables without a copy being sent. Only the command line asks
for them: a program that imports fabricwatch may have threads, which a fork would not survive.
"""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any

from fabricwatch.errors import FabricwatchError

NICENESS = 5  # what the parent does cannot be shared, so it must not wait for a core
PARENT_CHECK = 0.5  # seconds for which a worker may outlive a parent that was killed
KILLED = "a worker process was killed, perhaps for lack of memory: run again on one core, with 'taskset -c 0'"

_work: Callable[[int], Any]  # set in each worker


def _adopt(work: Callable[[int], Any], parent: int) -> None:
    global _work
    _work = work
    become_a_worker(parent)


def become_a_worker(parent: int) -> None:
    """Makes this process give way to its parent, and end with it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    os.nice(NICENESS)
    # A timer and not a thread, since glibc locks each allocation once a process has two.
    signal.signal(signal.SIGALRM, lambda *_: _end_without(parent))
    signal.setitimer(signal.ITIMER_REAL, PARENT_CHECK, PARENT_CHECK)


def _end_without(parent: int) -> None:
    if os.getppid() != parent:
        os._exit(1)


def _do(task: int) -> Any:
    return _work(task)


class Workers:
    """Processes that call one function with the number of a task."""

    def __init__(self, work: Callable[[int], Any], count: int) -> None:
        context = multiprocessing.get_context("fork")
        self._pool = ProcessPoolExecutor(count, context, _adopt, (work, os.getpid()))

    def start(self, task: int) -> "Future[Any]":
        return self._pool.submit(_do, task)


@contextmanager
def workers(work: Callable[[int], Any], count: int) -> Iterator[Workers]:
    """Gives so many workers, and ends them afterwards."""
    others = set(multiprocessing.active_children())
    pool = Workers(work, count)
    try:
        yield pool
    except BrokenExecutor:
        raise FabricwatchError(KILLED) from None
    finally:
        for process in set(multiprocessing.active_children()) - others:
            process.kill()
        pool._pool.shutdown(cancel_futures=True)
