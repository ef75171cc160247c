"""What the tables of Prometheus rules are made of.

In the texts, ``<name>`` stands for a setting: PromQL and alert templates already use braces and ``$``.
"""

import math
import textwrap
from dataclasses import dataclass
from typing import Literal

from fabricwatch.config import Config

PORT = "host, device, port, switch_port, queue"
SIDECAR_PORT = """{{ if $labels.switch_port }}{{ $labels.switch_port }}
    {{- else }}{{ $labels.host }} {{ $labels.device }} port {{ $labels.port }}{{ end }}
    {{- with $labels.queue }} queue {{ . }}{{ end }}"""


@dataclass(frozen=True)
class Record:
    name: str
    expr: str
    note: str = ""


@dataclass(frozen=True)
class Alert:
    name: str
    expr: str
    summary: str
    description: str
    severity: Literal["info", "warning", "critical"] = "warning"
    for_: float = 0
    keep_firing_for: float = 0
    exporter: str = ""
    next_step: str = ""
    note: str = ""


@dataclass(frozen=True)
class Group:
    name: str
    note: str
    rules: list[Alert | Record]
    interval: float = 0  # Prometheus's own by default


def slow_interval(config: Config) -> float:
    """For the groups that read every port or rank of a cluster. Twice in a window misses no rise."""
    return config.prometheus.window / 2


def bracketed(expr: str) -> str:
    return "(\n" + textwrap.indent(expr, "  ") + "\n)"


def duration(seconds: float) -> str:
    """Prometheus takes no fractions in a duration."""
    return f"{seconds:.0f}s" if seconds == int(seconds) else f"{math.ceil(round(seconds * 1000, 6))}ms"
