"""The prefixes that launchers and container tools put before a line. They nest in any order.

The innermost ``[rankN]:`` is taken as the global rank, though torchtitan's launcher prints the local rank in
that form. A line with only an srun or mpirun number belongs to the process whose NCCL lines had that label.
Without those, the number is the rank once an earlier line has shown that tasks are ranks, or if several tasks
die of one traceback each and none shows a launcher of its own.
"""

import re
from collections.abc import Container

from msgspec import Struct

from fabricwatch.events import short_host
from fabricwatch.parsing.lines.stamps import Stamp, Stamps

_LABEL = re.compile(
    r"""
      \ {0,8}(?:P\d+\ +\d{1,7}|(?P<task>\d{1,7})):(?:\ |$)      # srun -l
    | \ {0,4}\[rank(?P<rank>\d{1,7})\]:\ ?                      # PyTorch
    | (?P<local>\[[A-Za-z_][\w.-]{0,63}\d\]:)\ ?                # torchrun --tee
    | (?P<tag>(?:\[[^\]\s]{1,128}\]){1,3})<std(?:out|err)>:\ ?  # mpirun --tag-output
    | \[pod/[^\]\s]{1,512}\]\ ?                                 # kubectl logs --prefix
    | \([^()]{0,128}?pid=(?P<pid>\d{1,9})[^()]{0,64}\)\ ?       # Ray
    | (?P<stamp>\d{4}-\d\d-\d\dT[\d:.]{8,18}Z)\ (?!\S+\ kernel:) # kubectl logs --timestamps
    | (?P<clock>\[[\d/:.,TZ+ -]{14,40}\]|\d{4}-[\d:.,TZ+ -]{14,34}?)  # ts and its like, before a label
      \ (?=\[(?:rank|default)\d{1,7}\]:)
    | [\w.-]{1,64}/\d{1,5}\ (?=\[[a-z]+\d{1,7}\]:)              # NeMo-Run, TorchX
    | (?!(?:INFO|DEBUG|WARNING|ERROR):)
      (?P<host>[A-Za-z0-9][\w.-]{0,252}):(?:\ |$)               # pdsh
    | [\w.-]{1,128}\ +\|\ (?<=\d\ \ \|\ )                       # docker compose
    """,
    re.VERBOSE | re.ASCII,
)
_MPI_RANK = re.compile(r",(?:mpirank:)?(\d{1,7})[,\]]", re.ASCII)
_RANK_FOLLOWS = re.compile(r"\[(?:rank|default)\d{1,7}\]:", re.ASCII)
_GLOBAL_RANK = re.compile(r"(?<![\w-])(?<!local )(?<!node )(?:global_)?rank[ =:]{1,8}(\d{1,7})\b", re.ASCII)
_LOCAL_RANK = re.compile(r"local[_ ]rank[ =:]{1,8}[1-9]", re.ASCII)
_NAMED = re.compile(r"[A-Za-z.][\w.-]*:", re.ASCII)  # pdsh's label
_ADDRESS = re.compile(r"\d{1,3}(?:\.\d{1,3}){3}", re.ASCII)
# What a task prints if it starts processes of its own.
_LAUNCHER_WORDS = (
    "omp_num_threads environment", "distributed/run.py", "distributed.run", "distributed/elastic",
    "distributed.elastic", "launch.py", "multiprocessing/spawn.py", "`accelerate launch`",
)  # fmt: skip
_LAUNCHER = re.compile("|".join(map(re.escape, _LAUNCHER_WORDS)))
MAX_TASKS = 100_000


class Labels(Struct, gc=False):
    writer: str  # the labels that tell writers apart; "" without any
    body: str
    rank: int | None = None
    host: str | None = None
    pid: int | None = None
    stamp: Stamp | None = None
    task: int | None = None  # srun's or mpirun's number for the writer
    spaced: bool = False  # PyTorch's label has a space after it, as its exception hook writes it


def _is_host(match: re.Match[str], hosts: Container[str]) -> bool:
    name = match["host"]
    if name.partition(".")[0] in hosts or _ADDRESS.fullmatch(name):
        return True
    return any(map(str.isdigit, name)) and bool(_RANK_FOLLOWS.match(match.string, match.end()))


def _task(match: re.Match[str], outer: int | None) -> int | None:
    if match["task"]:
        return int(match["task"])
    if match["tag"] and (number := _MPI_RANK.search(match["tag"])):
        return int(number[1])
    return None if match["local"] else outer


def split_labels(line: str, hosts: Container[str], stamps: Stamps, aliases: Container[str] = ()) -> Labels:
    """Takes the labels off a line.

    A leading ``name:`` is a label only if the name is known to be a host's: messages start that way too.
    """
    at, writer, spaced = 0, "", False
    rank = host = pid = stamp = task = None
    while at < 1024 and (match := _LABEL.match(line, at)):
        kind = match.lastgroup
        if kind == "host" and match["host"] not in aliases:
            if not _is_host(match, hosts):
                break
            host = short_host(match["host"])
        at = match.end()
        if kind == "rank":
            # torchtitan's outer label is a local rank, and PyTorch's global one follows it.
            rank, spaced = int(match["rank"]), match[0].endswith(" ")
        elif kind in ("stamp", "clock"):
            stamp = found.moved(match.start()) if (found := stamps.find(match[kind])) else None
        else:
            writer += match[0].strip().replace("<stderr>", "<stdout>")
            pid = int(match["pid"]) if kind == "pid" else pid
            task = _task(match, task)
    return Labels(writer, line[at:], rank, host, pid, stamp, task, spaced)


def first_word(labels: Labels) -> str:
    """Returns the word that starts a message as in ``wandb: ...``, which is a label only if a host has that name."""
    match = _LABEL.match(labels.body)
    return match["host"] if match and match.lastgroup == "host" and match["host"].isalpha() else ""


def prefix_matters(labels: Labels) -> bool:
    """Whether labels of this shape may be none with other digits, or show if the launcher's tasks are ranks."""
    return bool(_NAMED.search(labels.writer)) or (labels.task is not None and labels.rank is not None)


def body_matters(labels: Labels) -> bool:
    """Whether a body of this shape may begin with a label that is not its first word, or tell about tasks."""
    if _LABEL.match(labels.body) and not first_word(labels):
        return True
    text = labels.body[:256].lower()
    return labels.task is not None and (bool(_LAUNCHER.search(text)) or ("rank" in text and "local" in text))


class Tasks:
    """Learns whether a launcher's tasks are ranks, since a thread's traceback has no label of PyTorch's.

    A task is as often a whole node, and then task 0 is the only one that holds the rank of its own number.
    Where no line says, tasks are ranks if several die of one traceback each, and none runs a launcher.
    """

    def __init__(self) -> None:
        self._are_ranks: bool | None = None
        self._launches = False  # some task has more than one process, or may have
        self._dead: set[int] = set()

    def known_rank(self, labels: Labels) -> int | None:
        """Returns the rank of a line that has been learned from, or that can teach nothing."""
        return labels.task if self._are_ranks and labels.task is not None else labels.rank

    def rank(self, labels: Labels) -> int | None:
        """Learns from a line, and returns its rank."""
        if labels.task is None or self._are_ranks is False:
            return labels.rank
        shown, text = labels.rank, labels.body[:256].lower()
        if shown is None and _LOCAL_RANK.search(text):
            shown = int(match[1]) if (match := _GLOBAL_RANK.search(text)) else None
        if shown is not None and (shown or labels.task):
            self._are_ranks = shown == labels.task
        self._launches = self._launches or bool(_LAUNCHER.search(text))
        return labels.task if self._are_ranks else labels.rank

    def died(self, task: int) -> bool:
        """Notes an uncaught error with no other label than its task, and says whether that is its rank."""
        self._launches |= task in self._dead
        if len(self._dead) < MAX_TASKS:
            self._dead.add(task)
        return self._are_ranks is None and not self._launches and len(self._dead) > 1
