import sys
from types import SimpleNamespace as Record

import pytest

from fabricwatch.config import Config
from fabricwatch.engine import Engine
from fabricwatch.errors import FabricwatchError
from fabricwatch.events import Gpu
from fabricwatch.sources.node.nvml import GpuReader
from support.logs import T, info, read, tables, verdict

pynvml = pytest.importorskip("pynvml")


@pytest.fixture
def driver(monkeypatch):
    """The real module, with the calls that reach the driver answered from a table. A code is an error."""
    answers = {
        "Init": None, "Shutdown": None, "EventSetCreate": "set", "EventSetFree": None,
        "DeviceRegisterEvents": None, "DeviceGetCount": 1, "DeviceGetHandleByIndex": "gpu",
        "DeviceGetIndex": 0, "DeviceGetPciInfo": Record(busId="00000001:0A:00.0"),
        "DeviceGetUtilizationRates": Record(gpu=100), "DeviceGetMemoryInfo": Record(used=3, total=8),
        "DeviceGetTemperature": 91, "DeviceGetCurrentClocksEventReasons": 0x20,
        "DeviceGetCurrentClocksThrottleReasons": 0x4,
    }  # fmt: skip
    driver = Record(errors={}, xids=[], calls=[])

    def answer(name):
        def call(*_):
            driver.calls.append(name)
            if name in driver.errors:
                raise pynvml.NVMLError(driver.errors[name])
            return answers[name]

        return call

    def wait(_, timeout):
        assert timeout == 0
        if not driver.xids:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_TIMEOUT)
        return Record(device="gpu", eventData=driver.xids.pop(0))

    for name in answers:
        monkeypatch.setattr(pynvml, f"nvml{name}", answer(name))
    monkeypatch.setattr(pynvml, "nvmlEventSetWait", wait)
    return driver


def test_a_gpu_is_read_in_base_units(driver):
    assert GpuReader("n1").poll(5) == [Gpu(5, "n1", "nvml", 0, 0, "10a000", 1.0, ["thermal"], 3, 8, 91, 0)]


def test_the_latest_xid_stays(driver):
    reader = GpuReader("n1")
    driver.xids += [13, 48]
    assert [reader.poll(now)[-1].xid for now in (1, 2)] == [48, 48]


@pytest.mark.parametrize("burst", [[48, 63, 45], [149, 154], [94, 94]])
def test_every_xid_of_a_burst_counts(driver, burst):
    engine, reader = Engine(Config(), tables()), GpuReader("gpu-a01")
    driver.xids += burst[:1] * (burst[0] == burst[-1])
    engine.feed(reader.poll(T - 9000))
    opened = "ncclCommInitRank comm 0x5 rank 0 nranks 1 cudaDev 0 nvmlDev 0 busId 10a000 commId 0xc4 - Init COMPLETE"
    engine.feed(read(f"[{T:.6f}] {info(opened)}"))
    driver.xids += burst
    engine.feed(reader.poll(T + 5))
    engine.finish(T + 60)
    assert verdict(engine.report()) == [("rank_crashed", "critical", [0], ["gpu-a01"])]


def test_what_a_driver_does_not_offer_is_unknown(driver):
    missing = ("DeviceGetUtilizationRates", "DeviceRegisterEvents", "DeviceGetCurrentClocksEventReasons")
    driver.errors = dict.fromkeys(missing, pynvml.NVML_ERROR_NOT_SUPPORTED)
    (gpu,) = GpuReader("n1").poll(0)
    assert (gpu.utilisation, gpu.xid, gpu.throttled, gpu.temperature) == (None, None, ["power_cap"], 91)


def test_a_lost_gpu_has_fallen_off_the_bus(driver):
    reader = GpuReader("n1")
    driver.errors["DeviceGetUtilizationRates"] = pynvml.NVML_ERROR_GPU_IS_LOST
    assert reader.poll(0) == [Gpu(0, "n1", "nvml", 0, 0, "10a000", xid=79)]


def test_closing_lets_go_of_the_driver_once(driver):
    reader = GpuReader("n1")
    reader.close()
    reader.close()
    assert (driver.calls.count("Shutdown"), reader.poll(0)) == (1, [])


def test_no_driver_is_a_clear_error(driver):
    driver.errors["Init"] = pynvml.NVML_ERROR_LIBRARY_NOT_FOUND
    with pytest.raises(FabricwatchError, match="needs NVIDIA's driver"):
        GpuReader("n1")


def test_a_missing_package_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    with pytest.raises(FabricwatchError, match=r"fabricwatch\[gpu\]"):
        GpuReader("n1")
