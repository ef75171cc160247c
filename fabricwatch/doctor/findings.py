"""The document that ``doctor --json`` prints. It is a public format (docs/reference/documents.md): add, never rename."""

from typing import Literal

from msgspec import Struct


class Check(Struct):
    # ``nccl``, ``logs``, ``rdma``, ``pause``, ``ecn``, ``credits``, ``ras``, ``pid_namespace``,
    # ``net_namespace``, ``nvml`` or ``extras``. A name can repeat.
    name: str
    state: Literal["ok", "blind", "note"]  # Whether fabricwatch can see this.
    text: str  # What was found.


class Device(Struct):
    device: str
    port: str | None
    link_layer: str | None  # InfiniBand or Ethernet.
    netdev: str | None  # Its network interface.
    up: bool | None  # Its state.
    counters: list[str]  # The canonical names of its counters.


class Setting(Struct):
    name: str  # A short name for it.
    lines: list[str]  # What to run in a POSIX shell.
    buys: str  # What it shows.
    cost: str  # What it costs the job.


class Findings(Struct, kw_only=True):
    schema: int = 1
    host: str
    nccl_version: str | None  # The version that the advice is for.
    devices: list[Device]  # The RDMA ports.
    checks: list[Check]  # What can and cannot be seen.
    environment: dict[str, str]  # The NCCL, RCCL and PyTorch variables that are set, with secrets hidden.
    settings: list[Setting]  # What to add to the job's environment.
