"""The prefixes that launchers and container tools put before a line. They nest in any order."""

import re
from collections.abc import Container
from typing import NamedTuple

from fabricwatch.parsing.stamps import Stamp, Stamps

_LABEL = re.compile(
    r"""
      \ {0,8}(?:P\d+\ +)?\d{1,7}:(?:\ |$)                       # srun -l
    | \ {0,4}\[rank(?P<rank>\d{1,7})\]:\ ?                      # PyTorch
    | \[[A-Za-z_][\w.-]{0,63}\d\]:\ ?                           # torchrun --tee
    | (?:\[[^\]\s]{1,128}\]){1,3}<std(?:out|err)>:\ ?           # mpirun --tag-output
    | \[pod/[^\]\s]{1,512}\]\ ?                                 # kubectl logs --prefix
    | \([^()]{0,128}?pid=(?P<pid>\d{1,9})[^()]{0,64}\)\ ?       # Ray
    | (?P<stamp>\d{4}-\d\d-\d\dT[\d:.]{8,18}Z)\ (?!\S+\ kernel:) # kubectl logs --timestamps
    | (?P<host>[A-Za-z0-9][\w.-]{0,252}):(?:\ |$)               # pdsh
    | [\w.-]{1,128}\ +\|\ (?=\S)(?<=\d\ \ \|\ )                 # docker compose
    """,
    re.VERBOSE | re.ASCII,
)


class Labels(NamedTuple):
    writer: str  # the labels that tell writers apart; "" without any
    body: str
    rank: int | None = None
    host: str | None = None
    pid: int | None = None
    stamp: Stamp | None = None


def split_labels(line: str, hosts: Container[str], stamps: Stamps) -> Labels:
    """A leading ``name:`` is a label only if the name is a known host: messages start that way too."""
    at, writer = 0, ""
    rank = host = pid = stamp = None
    while at < 1024 and (match := _LABEL.match(line, at)):
        if match["host"]:
            if (name := match["host"].partition(".")[0]) not in hosts:
                break
            host = name
        at = match.end()
        if match["rank"]:
            # torchtitan's outer label is a local rank, and PyTorch's global one follows it.
            rank = int(match["rank"])
        elif match["stamp"]:
            stamp = stamps.find(match["stamp"])
        else:
            writer += match[0].strip().replace("<stderr>", "<stdout>")
            pid = int(match["pid"]) if match["pid"] else pid
    return Labels(writer, line[at:], rank, host, pid, stamp)
