"""The prefixes that launchers and container tools put before a line. They nest in any order."""

import re
from collections.abc import Container
from typing import NamedTuple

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
    | (?P<host>[A-Za-z0-9][\w.-]{0,252}):(?:\ |$)               # pdsh
    | [\w.-]{1,128}\ +\|\ (?<=\d\ \ \|\ )                       # docker compose
    """,
    re.VERBOSE | re.ASCII,
)
_MPI_RANK = re.compile(r",(?:mpirank:)?(\d{1,7})[,\]]", re.ASCII)
_RANK_FOLLOWS = re.compile(r"\[(?:rank|default)\d{1,7}\]:", re.ASCII)
_GLOBAL_RANK = re.compile(r"(?<![\w-])(?<!local )(?<!node )(?:global_)?rank[ =:]{1,8}(\d{1,7})\b", re.ASCII)
_LOCAL_RANK = re.compile(r"local[_ ]rank[ =:]{1,8}[1-9]", re.ASCII)


class Labels(NamedTuple):
    writer: str  # the labels that tell writers apart; "" without any
    body: str
    rank: int | None = None
    host: str | None = None
    pid: int | None = None
    stamp: Stamp | None = None
    task: int | None = None  # srun's or mpirun's number for the writer
    spaced: bool = False  # PyTorch's label has a space after it, as its exception hook writes it


def split_labels(line: str, hosts: Container[str], stamps: Stamps, aliases: Container[str] = ()) -> Labels:
    """A leading ``name:`` is a label only if the name is known to be a host's: messages start that way too."""
    at, writer, spaced = 0, "", False
    rank = host = pid = stamp = task = None
    while at < 1024 and (match := _LABEL.match(line, at)):
        if (name := match["host"]) and name not in aliases:
            numbered = any(map(str.isdigit, name)) and _RANK_FOLLOWS.match(line, match.end())
            if not numbered and name.partition(".")[0] not in hosts:
                break
            host = short_host(name)
        at = match.end()
        if match["rank"]:
            # torchtitan's outer label is a local rank, and PyTorch's global one follows it.
            rank, spaced = int(match["rank"]), match[0].endswith(" ")
        elif match["stamp"]:
            stamp = found.moved(match.start()) if (found := stamps.find(match["stamp"])) else None
        else:
            writer += match[0].strip().replace("<stderr>", "<stdout>")
            pid = int(match["pid"]) if match["pid"] else pid
            if match["task"]:
                task = int(match["task"])
            elif match["tag"] and (number := _MPI_RANK.search(match["tag"])):
                task = int(number[1])
            elif match["local"]:
                task = None
    return Labels(writer, line[at:], rank, host, pid, stamp, task, spaced)


class Tasks:
    """Learns whether a launcher's tasks are ranks, since a thread's traceback has no label of PyTorch's.

    A task is as often a whole node, and then task 0 is the only one that holds the rank of its own number.
    """

    def __init__(self) -> None:
        self._are_ranks: bool | None = None

    def rank(self, labels: Labels) -> int | None:
        if labels.task is None or self._are_ranks is False:
            return labels.rank
        shown = labels.rank
        if shown is None and _LOCAL_RANK.search(text := labels.body[:256].lower()):
            shown = int(match[1]) if (match := _GLOBAL_RANK.search(text)) else None
        if shown is not None and (shown or labels.task):
            self._are_ranks = shown == labels.task
        return labels.task if self._are_ranks else labels.rank
