"""Worker processes that each answer thousands of small tasks, in the order in which they were given.

A pool of ``workers`` passes every task and answer through two threads, which cost a tenth of the time when a job
has hundreds of files. Here the parent reads the pipes itself, so it must call ``collect`` as it goes.
"""

import fcntl
import multiprocessing
import os
import pickle
import select
import traceback
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Generic, TypeVar

from fabricwatch.drivers.workers import KILLED, become_a_worker
from fabricwatch.errors import FabricwatchError

T = TypeVar("T")

MAX_SENT = 128  # tasks; so few always fit a pipe, and the two sides can never both wait to write
PIPE_BYTES = 1 << 20  # of answers that a worker can leave before it has to wait for the parent


def _serve(work: Callable[[int], object], tasks: Connection, answers: Connection, parent: int) -> None:
    become_a_worker(parent)
    with suppress(EOFError, BrokenPipeError):  # the parent is gone
        while True:
            task = tasks.recv()
            try:
                answer = work(task)
            except Exception as error:
                error.add_note(traceback.format_exc())
                answer = error
            answers.send(answer)


class Answer:
    """A task's result, which stays pickled until ``Lanes.result`` is asked for it."""

    data: bytes | None = None


class _Lane:
    """One worker, and the tasks that it has not answered."""

    def __init__(self, work: Callable[[int], object]) -> None:
        context = multiprocessing.get_context("fork")
        (tasks, self._tasks), (self.answers, answers) = context.Pipe(False), context.Pipe(False)
        with suppress(OSError):  # a user has a limit for all pipes together
            fcntl.fcntl(answers, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
        self._process = context.Process(target=_serve, args=(work, tasks, answers, os.getpid()))
        with tasks, answers:
            self._process.start()
        self._unsent: deque[int] = deque()
        self._open: deque[Answer] = deque()

    def start(self, task: int) -> Answer:
        self._unsent.append(task)
        self._open.append(answer := Answer())
        self._send()
        return answer

    def _send(self) -> None:
        if self._unsent and len(self._open) - len(self._unsent) < MAX_SENT:
            with suppress(BrokenPipeError):  # the end of its answers will say so
                self._tasks.send(self._unsent.popleft())

    def receive(self) -> None:
        try:
            data = self.answers.recv_bytes()
        except (EOFError, OSError):
            raise FabricwatchError(KILLED) from None
        self._open.popleft().data = data
        self._send()

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._tasks.close()
        self.answers.close()


class Lanes(Generic[T]):
    """Processes that call one function with the number of a task."""

    def __init__(self, work: Callable[[int], T]) -> None:
        self._work, self._poll = work, select.poll()
        self._lanes: dict[int, _Lane] = {}  # by the descriptor of their answers

    def add(self) -> Callable[[int], Answer]:
        """Starts a worker, and returns what gives it a task."""
        lane = _Lane(self._work)
        self._lanes[lane.answers.fileno()] = lane
        self._poll.register(lane.answers, select.POLLIN)
        return lane.start

    def collect(self, wait: bool = False) -> None:
        """Takes in the answers that are ready, which lets their workers go on."""
        while ready := self._poll.poll(None if wait else 0):
            wait = False
            for descriptor, _ in ready:
                self._lanes[descriptor].receive()

    def result(self, answer: Answer) -> T:
        """Waits for an answer. Raises what its task did."""
        while answer.data is None:
            self.collect(wait=True)
        result: T | Exception = pickle.loads(answer.data)
        if isinstance(result, Exception):
            raise result
        return result

    def close(self) -> None:
        for lane in self._lanes.values():
            lane.close()
