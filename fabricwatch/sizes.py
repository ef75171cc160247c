"""Sizes in bytes: a collective's size and bandwidth as nccl-tests counts them, and a size in words."""


def whole_bytes(op: str, nranks: int, size: int) -> int:
    """Inspector's size as nccl-tests counts it."""
    return size * nranks if op in ("AllGather", "ReduceScatter") else size


def size_class(size: int) -> int:
    """Sixteen classes to a doubling, since a job's shapes can vary from step to step."""
    shift = max(0, size.bit_length() - 5)
    return size >> shift << shift


def bus_factor(op: str | None, nranks: int) -> float | None:
    """Bus bandwidth over size / time, as nccl-tests defines it."""
    if op in ("Broadcast", "Reduce", "SendRecv"):
        return 1.0
    if nranks and op in ("AllReduce", "AllGather", "ReduceScatter", "AlltoAll", "Gather", "Scatter"):
        return (2 if op == "AllReduce" else 1) * (nranks - 1) / nranks
    return None


def in_words(size: float) -> str:
    """Writes a queue's size in bytes for people."""
    return f"{size / (1 << 20):.1f} MiB" if size >= 1 << 20 else f"{size / 1024:.0f} KiB"
