"""This node's GPUs through NVML, which only reads, and creates no CUDA context.

It shows each Xid that occurs while fabricwatch runs, and a lost GPU as Xid 79. GPUs are listed once, at the start.
"""

import importlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from fabricwatch.errors import FabricwatchError, missing_extra
from fabricwatch.events import Event, Gpu
from fabricwatch.parsing.node.gpu import bus_id, throttle_reasons

XID_FALLEN_OFF_THE_BUS = 79
MAX_XIDS_PER_POLL = 64


class GpuReader:
    def __init__(self, host: str) -> None:
        try:
            self._nvml: Any = importlib.import_module("pynvml")
        except ImportError:
            raise missing_extra("NVML", "gpu") from None
        nvml = self._nvml
        try:
            nvml.nvmlInit()
        except nvml.NVMLError as error:
            raise FabricwatchError(
                f"cannot read GPUs through NVML, which needs NVIDIA's driver: {error}"
            ) from None
        self._host = host
        self._closed = False
        # Kept from the start, since a GPU that is lost can no longer be asked who it is.
        self._gpus: dict[int, tuple[Any, str | None]] = {}
        self._xids: dict[int, int] = {}
        self._watch = self._ask(nvml.nvmlEventSetCreate)
        for index in range(self._ask(nvml.nvmlDeviceGetCount) or 0):
            if (handle := self._ask(nvml.nvmlDeviceGetHandleByIndex, index)) is None:
                continue
            pci = getattr(self._ask(nvml.nvmlDeviceGetPciInfo, handle), "busId", "")
            self._gpus[index] = handle, bus_id(pci.decode() if isinstance(pci, bytes) else pci)
            if self._watch is not None:
                with suppress(nvml.NVMLError):
                    nvml.nvmlDeviceRegisterEvents(handle, nvml.nvmlEventTypeXidCriticalError, self._watch)
                    self._xids[index] = 0
        if not self._gpus:
            self.close()
            raise FabricwatchError("NVML shows no GPU that can be read")

    def poll(self, now: float) -> list[Event]:
        if self._closed:
            return []
        xids = list(self._new_xids(now))
        return [*xids, *(self._read(index, handle, bus, now) for index, (handle, bus) in self._gpus.items())]

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            if self._watch is not None:
                self._ask(self._nvml.nvmlEventSetFree, self._watch)
            self._ask(self._nvml.nvmlShutdown)

    def _ask(self, query: Callable[..., Any], *arguments: Any) -> Any:
        """None for what this GPU or driver does not offer."""
        try:
            return query(*arguments)
        except self._nvml.NVMLError:
            return None

    def _new_xids(self, now: float) -> Iterator[Gpu]:
        """Yields a sample for each Xid. A fault is a burst of them, and the last is often only the clean-up."""
        for _ in range(MAX_XIDS_PER_POLL if self._xids else 0):
            if (event := self._ask(self._nvml.nvmlEventSetWait, self._watch, 0)) is None:
                return
            if (index := self._ask(self._nvml.nvmlDeviceGetIndex, event.device)) in self._gpus:
                self._xids[index] = int(event.eventData)
                # Only a change counts as new, so each starts from none: the same code can come again.
                for xid in 0, self._xids[index]:
                    yield Gpu(now, self._host, "nvml", 0, index, self._gpus[index][1], xid=xid)

    def _read(self, index: int, handle: Any, bus: str | None, now: float) -> Gpu:
        nvml = self._nvml
        gpu = Gpu(now, self._host, "nvml", 0, index, bus, xid=self._xids.get(index))
        try:
            gpu.utilisation = nvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100
        except nvml.NVMLError as error:
            if error.value == nvml.NVML_ERROR_GPU_IS_LOST:
                gpu.xid = XID_FALLEN_OFF_THE_BUS
                return gpu
        if (memory := self._ask(nvml.nvmlDeviceGetMemoryInfo, handle)) is not None:
            gpu.memory_used, gpu.memory_total = memory.used, memory.total
        gpu.temperature = self._ask(nvml.nvmlDeviceGetTemperature, handle, nvml.NVML_TEMPERATURE_GPU)
        # The second is the name before driver 535.
        for name in ("nvmlDeviceGetCurrentClocksEventReasons", "nvmlDeviceGetCurrentClocksThrottleReasons"):
            if hasattr(nvml, name) and (bits := self._ask(getattr(nvml, name), handle)) is not None:
                gpu.throttled = throttle_reasons(bits)
                break
        return gpu
