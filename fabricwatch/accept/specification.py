"""What a cluster should achieve: the settings, checked against each other and in base units."""

from dataclasses import dataclass

from fabricwatch.config import AcceptanceConfig
from fabricwatch.errors import FabricwatchError
from fabricwatch.hostlists import expand, is_node_name
from fabricwatch.parsing.job.nccl_tests import OPERATIONS

_BY_NAME = {op.lower(): op for op in OPERATIONS.values()}


@dataclass(frozen=True)
class Specification:
    settings: AcceptanceConfig
    line_rate: float | None  # of a node, in bytes per second
    least_bandwidth: float | None  # bytes per second
    operations: frozenset[str]  # whose bandwidth is judged; all if empty
    hosts: list[str]
    tolerance: float  # by how much a sweep may take longer than the same one on other nodes


def _operation(name: str) -> str:
    if op := _BY_NAME.get(name.lower().removesuffix("_perf").replace("_", "")):
        return op
    raise FabricwatchError(f"unknown collective {name[:40]!r}: use one of {', '.join(OPERATIONS)}")


def specification(settings: AcceptanceConfig, tolerance: float) -> Specification:
    """Raises FabricwatchError for settings that contradict each other."""
    if (settings.nics is None) != (settings.line_rate is None):
        raise FabricwatchError("a node's line rate takes both --nics and --line-rate")
    if settings.fail_share > settings.pass_share:
        raise FabricwatchError("acceptance.fail_share is above acceptance.pass_share")
    hosts = [] if settings.hosts is None else expand(settings.hosts)
    if odd := [host for host in hosts if not is_node_name(host)]:
        raise FabricwatchError(f"--hosts: {odd[0]!r} is not a node's name")
    return Specification(
        settings,
        settings.nics * settings.line_rate * 1e9 / 8 if settings.nics and settings.line_rate else None,
        settings.min_bus_bandwidth and settings.min_bus_bandwidth * 1e9,
        frozenset(map(_operation, settings.collectives)),
        hosts,
        tolerance,
    )
