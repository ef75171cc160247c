"""One rank of a small job on the real NCCL library, with no_gpu.c preloaded. One rank can be made to go wrong.

This program is the GPU too: a kernel starts, waits until every rank has started the same one, and ends. The fault
comes from the environment, and nothing that the job prints tells of it.
"""

import ctypes
import mmap
import os
import signal
import time
from collections import Counter
from ctypes import byref, c_size_t, c_uint64, c_void_p
from pathlib import Path

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
FOLDER = Path(os.environ["JOB_SCRATCH"])
FAULT = os.environ["JOB_FAULT"] if int(os.environ["JOB_FAULTY_RANK"]) == RANK else "none"
STEPS, BAD_STEP, STEP_SECONDS = 40, 35, 0.2
FLOAT32, SUM, COUNT = 7, 0, c_size_t(4096)

stand_in = ctypes.CDLL(None)


class UniqueId(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_char * 128)]


def load_nccl():
    """Loads NCCL, and points each function of its CUDA runtime at the stand-in."""
    nccl = ctypes.CDLL(os.environ["JOB_NCCL"])
    rows = (line.split() for line in Path(os.environ["JOB_SYMBOLS"]).read_text().splitlines())
    offsets = {name: int(offset, 16) for offset, _, name in rows}
    base = ctypes.cast(nccl.ncclGetVersion, c_void_p).value - offsets.pop("ncclGetVersion")
    for name, offset in offsets.items():
        assert stand_in.redirect(c_void_p(base + offset), name.encode()) == 0
    return nccl


class Gpu:
    def __init__(self):
        self.queue, self.numbers, self.kernels = [], Counter(), 0
        with open(FOLDER / "barrier", "r+b") as file:
            self.reached = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")

    def launch(self, result):
        """Queues the kernel of the call that has just returned this."""
        assert result == 0
        self.queue.append(c_void_p.in_dll(stand_in, "launched").value)

    def run(self, can_finish=True):
        for communicator in self.queue:
            self.kernels += 1
            self.numbers[communicator] += 1
            kernel = c_void_p(communicator), c_uint64(self.numbers[communicator])
            assert stand_in.stamp_kernel(*kernel, False) == 0
            self.reached[RANK] = self.kernels if can_finish else -1
            while min(self.reached) < self.kernels:
                time.sleep(0.01)
            assert stand_in.stamp_kernel(*kernel, True) == 0
        self.queue.clear()


def wait_until(name):
    while not (FOLDER / name).exists():
        time.sleep(0.05)


def train(nccl, world, pair):
    gpu, data = Gpu(), ctypes.create_string_buffer(1 << 16)
    for step in range(1, STEPS + 1):
        time.sleep(STEP_SECONDS)
        fault = FAULT if step == BAD_STEP else "none"
        if fault != "none":
            (FOLDER / "fault").touch()
        if fault == "stops":
            wait_until("never")
        if fault in ("SIGKILL", "SIGSTOP"):
            signal.raise_signal(getattr(signal, fault))
        if fault == "other":
            gpu.launch(nccl.ncclBroadcast(data, data, COUNT, FLOAT32, 0, world, None))
        else:
            gpu.launch(nccl.ncclAllReduce(data, data, COUNT, FLOAT32, SUM, world, None))
        gpu.launch(nccl.ncclAllGather(data, data, COUNT, FLOAT32, pair, None))
        transfer = nccl.ncclRecv if RANK % 2 else nccl.ncclSend
        gpu.launch(transfer(data, COUNT, FLOAT32, RANK ^ 1, world, None))
        if fault == "gpu_stuck":
            wait_until("never")
        gpu.run(can_finish=fault != "other")


def main():
    nccl, unique, world, pair = load_nccl(), UniqueId(), c_void_p(), c_void_p()
    if FAULT == "never_joins":
        (FOLDER / "fault").touch()
        wait_until("never")
    assert nccl.ncclGetUniqueId(byref(unique)) == 0
    assert nccl.ncclCommInitRank(byref(world), RANKS, unique, RANK) == 0
    assert nccl.ncclCommSplit(world, RANK % 2, RANK, byref(pair), None) == 0
    train(nccl, world, pair)
    (FOLDER / f"done-{RANK}").touch()
    wait_until("leave")
    # The network's work never ends, since no data moves, so destroying the communicators would wait for ever.
    os._exit(0)


if __name__ == "__main__":
    main()
