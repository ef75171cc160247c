"""What NVML and dcgm-exporter say about a GPU, in the terms of the ``gpu`` event."""

import re
from collections.abc import Mapping

from fabricwatch.events import Event, Gpu
from fabricwatch.parsing.counter_names import Meaning
from fabricwatch.parsing.job.nccl import Origin

MAX_GPUS = 200_000
# DCGM's markers for "no value" start here in its 32-bit fields.
BLANK = 0x7FFFFFF0

_BUS = re.compile(r"([0-9a-f]{4,8}):([0-9a-f]{2}):([0-9a-f]{2})\.([0-7])", re.IGNORECASE)
_POWER_CAP, _HARDWARE, _SOFT_THERMAL, _HARD_THERMAL, _POWER_BRAKE = 0x4, 0x8, 0x20, 0x40, 0x80


def bus_id(pci: str) -> str | None:
    """``00000000:3B:00.0`` as NCCL prints it: ``3b000``."""
    match = _BUS.fullmatch(pci)
    return f"{int(''.join(match.groups()), 16):x}" if match else None


def throttle_reasons(bits: int) -> list[str]:
    """Being idle, or held at a clock that someone chose, is no throttling."""
    reasons = {
        "thermal": bits & (_SOFT_THERMAL | _HARD_THERMAL),
        "power_brake": bits & _POWER_BRAKE,
        # The driver sets this bit along with either of its two known causes.
        "hardware": bits & _HARDWARE and not bits & (_HARD_THERMAL | _POWER_BRAKE),
        "power_cap": bits & _POWER_CAP,
    }
    return [reason for reason, present in reasons.items() if present]


class GpuSamples:
    """An exporter gives one fact per line, and so one event."""

    def __init__(self) -> None:
        self._memory: dict[tuple[str | None, int], dict[str, int]] = {}

    def events(self, meaning: Meaning, raw: float, labels: Mapping[str, str], at: Origin) -> list[Event]:
        index = labels.get(label := meaning.labels["device"], "")
        if not (index.isascii() and index.isdigit() and len(index) < 6):
            raise ValueError(f"the label {label} should be the GPU's index")
        fact, value = meaning.name.removeprefix("gpu_"), raw * meaning.multiplier / meaning.divisor
        is_memory = fact.startswith("memory_")
        # A size that is exported in bytes can rightly be that large.
        if raw >= BLANK and (meaning.multiplier > 1 or not is_memory):
            return []
        if is_memory and labels.get("GPU_I_ID"):
            return []  # one MIG slice's
        gpu = Gpu(*at, int(index), bus_id(labels.get("pci_bus_id", "")))
        if fact == "throttle_reasons":
            gpu.throttled = throttle_reasons(int(value))
        elif fact == "xid":
            gpu.xid = int(value)
        elif fact == "utilisation":
            gpu.utilisation = min(value, 1.0)
        elif fact == "temperature":
            gpu.temperature = value
        else:
            gpu.memory_used = int(value) if fact == "memory_used" else None
            gpu.memory_total = int(value) if fact == "memory_total" else self._total(gpu, fact, int(value))
            if gpu.memory_used is None and gpu.memory_total is None:
                return []
        return [gpu]

    def _total(self, gpu: Gpu, part: str, size: int) -> int | None:
        """Known once used, free and reserved memory have all come."""
        if len(self._memory) >= MAX_GPUS:
            self._memory.clear()
        parts = self._memory.setdefault((gpu.host, gpu.index), {})
        parts[part] = size
        return sum(self._memory.pop((gpu.host, gpu.index)).values()) if len(parts) == 3 else None
