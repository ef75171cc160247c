"""Slurm's host lists, such as ``gpu[01-03,07],login1``."""

import re
from collections.abc import Iterable

from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet, NodeSetException

from fabricwatch.errors import FabricwatchError

MAX_HOSTS = 200_000

# Slurm takes ALL for every node. Numbers stay short enough for its parser.
_NODE_NAME = re.compile(r"(?!all$|[\d.]+$|.*\d{19})[a-z0-9][\w.-]{0,252}", re.ASCII | re.IGNORECASE)
_LIST = re.compile(r"(?:[\w.,-]|\[[\d,-]+\])+", re.ASCII)
_RANGE = re.compile(r"(\d+)-(\d+)(?=[\d,-]*\])")


def is_node_name(name: str) -> bool:
    """Says whether a command would take this text for one node, and for nothing else."""
    return bool(_NODE_NAME.fullmatch(name))


def fold(hosts: Iterable[str]) -> str:
    """Writes node names as one list. It leaves out whatever is no node name."""
    names = sorted(set(filter(is_node_name, hosts)))
    # Older releases of Slurm refuse text after a range, so only a name's last digits are folded.
    numbered = NodeSet.fromlist([name for name in names if name[-1].isdigit()], resolver=RESOLVER_NOGROUP)
    numbered.fold_axis = [-1]
    return ",".join(filter(None, [str(numbered), *(name for name in names if not name[-1].isdigit())]))


def expand(text: str) -> list[str]:
    """Returns the names in a list, in their natural order. Raises FabricwatchError for anything else."""
    wrong = FabricwatchError(f"{text[:80]!r} is not a host list such as gpu[01-08],login1")
    too_many = FabricwatchError(f"a host list is over the limit of {MAX_HOSTS:,} hosts")
    # ClusterShell also has operators and groups, which Slurm would not understand.
    if not _LIST.fullmatch(text):
        raise wrong
    try:
        if sum(int(last) - int(first) for first, last in _RANGE.findall(text)) > MAX_HOSTS:
            raise too_many
        nodes = NodeSet(text, resolver=RESOLVER_NOGROUP)
    except (NodeSetException, ValueError):
        raise wrong from None
    if len(nodes) > MAX_HOSTS:
        raise too_many
    return list(nodes)
