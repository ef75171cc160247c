"""PyTorch's names for operations and element types, in the terms that Inspector's records use."""

import re
from functools import lru_cache

# By the name of the type in PyTorch, in lower case, and by its name in C++.
_ELEMENT_BYTES = {
    "bool": 1, "byte": 1, "char": 1, "short": 2, "half": 2, "bfloat16": 2, "int": 4, "float": 4, "long": 8,
    "double": 8, "complexfloat": 8, "complexdouble": 16,
    "unsigned char": 1, "signed char": 1, "short int": 2, "long int": 8,
}  # fmt: skip
# The first whose letters a name holds.
_OPERATIONS = {
    "allreduce": "AllReduce", "reducescatter": "ReduceScatter", "allgather": "AllGather", "alltoall": "AlltoAll",
    "barrier": "AllReduce", "broadcast": "Broadcast", "reduce": "Reduce", "gather": "Gather", "scatter": "Scatter",
    "sendrecv": "SendRecv", "send": "Send", "recv": "Recv",
}  # fmt: skip
POINT_TO_POINT = frozenset({"Send", "Recv", "SendRecv"})


def element_bytes(name: str) -> int | None:
    name = name.removeprefix("c10::").lower()
    return 1 if name.startswith("float8") else _ELEMENT_BYTES.get(name)


@lru_cache(maxsize=1024)
def operation(name: str) -> str | None:
    """Returns NCCL's name for an operation, such as ``AllGather`` for ``_allgather_base``."""
    letters = re.sub("[^a-z]", "", name[:128].lower())
    return next((op for known, op in _OPERATIONS.items() if known in letters), None)


def recorded_bytes(op: str, input_bytes: int, nranks: int) -> int:
    """Returns the size that Inspector would give, which for a ReduceScatter is one rank's share."""
    return input_bytes // nranks if op == "ReduceScatter" and nranks else input_bytes
