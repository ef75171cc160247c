"""Reads ``py-spy dump``, as text or JSON, and says where each process stands.

A process is waiting if its main thread is inside a collective or a synchronisation with its GPU. Without
``--native`` only Python's frames show, so a rank that waits inside ``loss.item()`` seems not to wait.
Launchers and helper processes are left out: they never wait for a collective, and are no ranks.
"""

import re
import sys
from typing import NamedTuple

import msgspec

from fabricwatch.events import Event, GroupStatus
from fabricwatch.parsing.job.error_text import is_library
from fabricwatch.parsing.job.faults import Writer
from fabricwatch.parsing.job.nccl import Origin

WORDS = ("Process 0",)  # the line that starts a dump holds this, with any digit
MAX_OPEN = 4096  # dumps whose lines are interleaved

_PROCESS = re.compile(r"Process (\d{1,9}): (.+)", re.ASCII)
_THREAD = re.compile(r'Thread (\w{1,20})(?: \([\w+]+\))?(?:: "(.*)")?$', re.ASCII)
_FRAME = re.compile(r" +(.+) \(([^()]+?)(?::(\d{1,9}))?\)$", re.ASCII)
_PREAMBLE = ("Python v", "Parent Process ")
_RANK_IN_COMMAND = re.compile(
    r"(?:--(?:global[_-])?rank[ =]|(?<!\w)RANK=|::(?:Worker|scheduler)_TP)(\d{1,7})\b"
)
_RANK_IN_NAME = re.compile(r"(?<!local[_-])(?<!node[_-])(?<![a-z])rank[_-]?(\d{1,7})[^/]*$", re.ASCII)

# py-spy shortens a path to its package, so the path alone does not show what is installed.
_FRAMEWORKS = frozenset(
    ("torch", "deepspeed", "transformers", "accelerate", "datasets", "lightning", "pytorch_lightning",
     "lightning_fabric", "transformer_engine", "apex", "triton", "numpy", "ray", "hydra", "tqdm", "jax")
)  # fmt: skip
_DISTRIBUTED = ("distributed_c10d.py", "_functional_collectives.py", "distributed/rendezvous.py")
_COLLECTIVE = re.compile(
    r"all_?(?:reduce|gather|to_all)|(?:reduce|broadcast|gather|scatter|i?send|i?recv|wait)(?:_|$)"
    r"|batch_isend|(?:monitored_)?barrier|init_process_group|new_group|split_group|destroy_process_group"
)
_NATIVE_WAIT = re.compile(
    r"c10d::[\w:]*(?:wait|synchronize)\w*|nccl(?:Group|Comm|All|Reduce|Broadcast|Send|Recv)\w*"
    r"|(?:cuda|cu|hip)(?:Stream|Device|Event|Ctx)Synchronize"
)
_NO_RANK = re.compile(
    r"distributed/elastic/agent/|deepspeed/launcher/|accelerate/commands/|data/_utils/worker\.py"
    r"|resource_tracker\.py|_inductor/compile_worker/"
)


class Frame(NamedTuple):
    function: str
    path: str
    line: int

    @property
    def is_python(self) -> bool:
        return self.path.endswith((".py", ">"))

    @property
    def is_users(self) -> bool:
        package = self.path.partition("/")[0].removesuffix(".py")
        installed = package in _FRAMEWORKS or package in sys.stdlib_module_names or is_library(self.path)
        return self.is_python and not installed


class Thread(msgspec.Struct):
    """What matters of a stack, which is read from its innermost frame outwards."""

    innermost: Frame | None = None  # of Python's
    users: Frame | None = None
    waits_in: str = ""
    in_backward: bool = False
    is_rank: bool = True

    def add(self, frame: Frame) -> None:
        name = frame.function.rpartition(".")[2]
        if not frame.is_python:
            if not self.innermost and (wait := _NATIVE_WAIT.match(frame.function)):
                self.waits_in = wait[0]
            return
        self.innermost = self.innermost or frame
        in_collective = frame.path.endswith(_DISTRIBUTED) and _COLLECTIVE.match(name)
        if in_collective or (name == "synchronize" and "torch/" in frame.path):
            self.waits_in = name
        self.in_backward |= frame is self.innermost and "torch/autograd/" in frame.path
        self.is_rank &= not _NO_RANK.search(frame.path) and not (name == "join" and "spawn.py" in frame.path)
        if not self.users and frame.is_users:
            self.users = frame


class Dump(msgspec.Struct):
    at: Origin
    pid: int
    rank: int | None
    main: Thread | None = None
    others: list[Thread] = []  # the latest, and one that waits

    def thread(self, name: str | None, thread_id: object) -> Thread:
        """Starts the next thread. The first is taken for the main one until another shows that it is."""
        thread = Thread()
        if not self.main or name == "MainThread" or str(thread_id) == str(self.pid):
            thread, self.main = self.main or thread, thread
            self.others = [thread, *self.others[:1], self.main]
            return self.main
        self.others = [*[other for other in self.others if other.waits_in][:1], thread]
        return thread

    def events(self) -> list[Event]:
        if not self.main or not self.main.is_rank or not (frame := self.main.users or self.main.innermost):
            return []
        waits_in = self.main.waits_in
        if self.main.in_backward:  # which runs in a thread of its own
            waits_in = waits_in or next((other.waits_in for other in self.others if other.waits_in), "")
        text = f"{frame.path}:{frame.line} in {frame.function}" + f", waiting in {waits_in}" * bool(waits_in)
        unfinished = int(bool(waits_in))
        return [
            GroupStatus(*self.at, self.rank, "", None, None, None, text, "stack", pid=self.pid, unfinished=unfinished)
        ]  # fmt: skip


def _rank(command: str, source: str) -> int | None:
    match = _RANK_IN_COMMAND.search(command) or _RANK_IN_NAME.search(source)
    return int(match[1]) if match else None


class StackText:
    """The text of dumps, which pdsh or srun may have gathered from many hosts at once."""

    def __init__(self) -> None:
        self.open: dict[str, Dump] = {}  # by launcher label

    def parse(self, text: str, label: str, writer: Writer) -> tuple[list[Event], bool]:
        """Returns the process whose dump this line ends, and whether the line is part of a dump."""
        dump = self.open.get(label)
        if dump and self._extend(dump, text):
            return [], True
        events = self.open.pop(label).events() if dump else []
        if (match := _PROCESS.match(text)) and len(self.open) < MAX_OPEN:
            rank = _rank(match[2], writer.at.source) if writer.rank is None else writer.rank
            self.open[label] = Dump(writer.at, int(match[1]), rank)
        return events, False

    @staticmethod
    def _extend(dump: Dump, text: str) -> bool:
        if thread := _THREAD.match(text):
            dump.thread(thread[2], thread[1])
        elif text.startswith(" ") and dump.others:
            # Local variables are indented further.
            if not text.startswith(" " * 7) and (frame := _FRAME.match(text)):
                dump.others[-1].add(Frame(frame[1], frame[2], int(frame[3] or 0)))
        elif text and not text.startswith(_PREAMBLE):
            return False
        return True

    def close(self) -> list[Event]:
        dumps, self.open = self.open, {}
        return [event for dump in dumps.values() for event in dump.events()]


class _JsonFrame(msgspec.Struct):
    name: str
    filename: str
    line: int
    short_filename: str | None = None


class _JsonThread(msgspec.Struct):
    pid: int
    frames: list[_JsonFrame]
    thread_name: str | None = None
    os_thread_id: int | None = None


def parse_stack_json(document: object, at: Origin) -> list[Event] | None:
    """Reads ``py-spy dump --json``. Returns None for any other document."""
    first = document[0] if isinstance(document, list) and document else None
    if not isinstance(first, dict) or not {"frames", "owns_gil"} <= first.keys():
        return None
    try:
        threads = msgspec.convert(document, list[_JsonThread])
    except msgspec.ValidationError as error:
        raise ValueError(f"py-spy dump: {error}") from None
    dumps: dict[int, Dump] = {}
    for each in threads:
        dump = dumps.setdefault(each.pid, Dump(at, each.pid, _rank("", at.source)))
        thread = dump.thread(each.thread_name, each.os_thread_id)
        for frame in each.frames:
            thread.add(Frame(frame.name, frame.short_filename or frame.filename, frame.line))
    return [event for dump in dumps.values() for event in dump.events()]
