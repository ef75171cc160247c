"""A small data-parallel training job on Gloo, for torchrun. One rank can be made to go wrong.

The fault comes from the environment, and nothing that the job prints tells of it.
"""

import os
import signal
import threading
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _dump_fr_trace, _dump_fr_trace_json

STEPS = 30
BAD_STEP = 20
STEP_SECONDS = 0.05
DUMP_AFTER_SECONDS = 4
TIMEOUT_SECONDS = int(os.environ["JOB_TIMEOUT_SECONDS"])

RANK = int(os.environ["RANK"])
FAULT = os.environ["JOB_FAULT"] if int(os.environ["JOB_FAULTY_RANK"]) == RANK else "none"


class Recorder:
    """Dumps once: on a stall, on SIGTERM or at exit. With NCCL, PyTorch's own watchdog does this.

    A stall is dumped before the timeout, because Gloo records a collective that failed as finished.
    """

    def __init__(self, folder, as_json):
        self.path = folder / (f"trace_rank_{RANK}" + (".json" if as_json else ""))
        self.read = _dump_fr_trace_json if as_json else _dump_fr_trace
        self.progress = threading.Event()
        self.lock = threading.RLock()
        threading.Thread(target=self.watch, daemon=True).start()
        signal.signal(signal.SIGTERM, self.terminate)

    def watch(self):
        self.progress.wait()
        while self.progress.wait(DUMP_AFTER_SECONDS):
            self.progress.clear()
        self.dump()

    def terminate(self, number, _frame):
        self.dump()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    def dump(self):
        with self.lock:
            if not self.path.exists() or not self.path.stat().st_size:
                self.path.write_bytes(self.read())


def load_batch(fault):
    time.sleep(STEP_SECONDS)
    if fault == "skip":
        time.sleep(10 * TIMEOUT_SECONDS)
    if fault == "kill":
        signal.raise_signal(signal.SIGKILL)
    return torch.randn(32, 15 if fault == "raise" else 16)


def train(recorder):
    torch.manual_seed(0)
    model = torch.nn.Linear(16, 1, bias=False)
    torch.manual_seed(RANK)
    for step in range(1, STEPS + 1):
        started = time.monotonic()
        fault = FAULT if step == BAD_STEP else "none"
        batch = load_batch(fault)
        loss = (model(batch) - batch.sum(1, keepdim=True)).square().mean()
        (gradient,) = torch.autograd.grad(loss, model.weight)
        if fault == "other":
            dist.broadcast(gradient, src=0)
        else:
            dist.all_reduce(gradient)
        model.weight.data -= 0.01 * gradient
        recorder.progress.set()
        if RANK == 0:
            print(
                f"step {step} | loss {loss.item():.4f} | {time.monotonic() - started:.3f} s/step", flush=True
            )


def main():
    dist.init_process_group(
        "gloo",
        init_method=f"file://{os.environ['JOB_STORE']}",
        rank=RANK,
        world_size=int(os.environ["WORLD_SIZE"]),
        timeout=timedelta(seconds=TIMEOUT_SECONDS),
    )
    recorder = Recorder(Path(os.environ["JOB_FOLDER"]), os.environ["JOB_DUMP_FORMAT"] == "json")
    try:
        train(recorder)
        # Gloo retires a collective just after it wakes the caller.
        time.sleep(STEP_SECONDS)
    finally:
        recorder.dump()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
