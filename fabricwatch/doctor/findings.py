"""The document that ``doctor --json`` prints. It is a public format (docs/doctor.md): add, never rename."""

from typing import Literal

from msgspec import Struct


class Check(Struct):
    name: str
    state: Literal["ok", "blind", "note"]
    text: str


class Device(Struct):
    device: str
    port: str | None
    link_layer: str | None
    netdev: str | None
    up: bool | None
    counters: list[str]  # canonical names


class Setting(Struct):
    name: str
    lines: list[str]  # for a POSIX shell
    buys: str
    cost: str


class Findings(Struct, kw_only=True):
    schema: int = 1
    host: str
    nccl_version: str | None
    devices: list[Device]
    checks: list[Check]
    environment: dict[str, str]
    settings: list[Setting]
