"""A training job that writes its logs as it goes, for tests of the daemon."""

import json
import threading
import time
from datetime import UTC, datetime

NO_PID = 5_000_000  # above any real one


class FakeJob:
    """One file for each rank; rank 0 also prints step lines. As a context manager it steps until told to stop.

    ``late`` maps a rank to the seconds that it makes the others wait, in Inspector's records.
    """

    def __init__(self, folder, ranks=2, *, hosts=None, pids=None, number=1, inspector=False, clock=time.time):
        folder.mkdir(parents=True, exist_ok=True)
        self.hosts = hosts or ["node-a"] * ranks
        self.pids = pids or [NO_PID + number * len(self.hosts) + rank for rank in range(len(self.hosts))]
        self.ranks, self.id, self.clock = range(len(self.hosts)), f"0x{0xAB << 56 | number:016x}", clock
        self.paths = [folder / f"{self.hosts[rank]}.{number}.{rank}.log" for rank in self.ranks]
        self.inspector, self.late, self.steps, self.interval = inspector, {}, 0, 0.1
        self.calls = [0] * len(self.ranks)
        self._halt, self._thread = threading.Event(), None

    def __enter__(self):
        return self.begin().resume()

    def __exit__(self, *_):
        self.stop()

    def write(self, rank, text):
        with self.paths[rank].open("a") as file:
            file.write(text)

    def nccl(self, rank, message):
        stamp = datetime.fromtimestamp(self.clock(), UTC).strftime("%Y-%m-%dT%H:%M:%S.%f%z")
        pid = self.pids[rank]
        return f"[{stamp}] {self.hosts[rank]}:{pid}:{pid} [{rank % 8}] NCCL INFO {message}\n"

    def begin(self):
        """Opens the files anew, as NCCL does."""
        size, nodes = len(self.ranks), len(set(self.hosts))
        for rank in self.ranks:
            init = f"ncclCommInitRankConfig comm 0x5500 rank {rank} nranks {size} cudaDev {rank % 8} nvmlDev {rank % 8} busId 19000 commId {self.id} - Init"
            layout = f"comm 0x5500 rank {rank} nRanks {size} nNodes {nodes} localRanks {size // nodes} localRank 0 MNNVL 0"
            lines = "Bootstrap: Using eth0:192.0.2.1<0>", "NCCL version 2.28.9+cuda12.9", f"{init} START", layout, f"{init} COMPLETE"  # fmt: skip
            self.paths[rank].write_text("".join(self.nccl(rank, line) for line in lines))
        return self

    def call_line(self, rank):
        self.calls[rank] += 1
        return self.nccl(
            rank,
            f"AllReduce: opCount {self.calls[rank]:x} sendbuff 0x7f00 recvbuff 0x7f00 count 4096 datatype 7 op 0 root 0 comm 0x5500 [nranks={len(self.ranks)}] stream 0x5600",
        )

    def step(self, calls=1):
        self.steps += 1
        for rank in self.ranks:
            lines = [self.call_line(rank) for _ in range(calls)]
            self.write(rank, "".join(lines) + (self._timing(rank) if self.inspector else ""))
        self.write(
            0,
            f" iteration {self.steps:8}/  900000 | consumed samples: {self.steps * 512} | elapsed time per iteration (ms): {self.interval * 1000:.1f} | lm loss: 2.0E+00 |\n",
        )

    def _timing(self, rank):
        seconds = 0.01 + max(self.late.values(), default=0) - self.late.get(rank, 0)
        header = {"id": self.id, "rank": rank, "n_ranks": len(self.ranks), "nnodes": len(set(self.hosts))}
        about = {
            "dump_timestamp_us": int(self.clock() * 1e6),
            "hostname": self.hosts[rank],
            "pid": self.pids[rank],
        }
        call = {"coll": "AllReduce", "coll_sn": self.steps, "coll_msg_size_bytes": 1 << 28}
        call |= {"coll_exec_time_us": int(seconds * 1e6), "coll_timing_source": "kernel_gpu"}
        return (
            json.dumps({"header": header, "metadata": about, "coll_perf": call}, separators=(",", ":")) + "\n"
        )

    def resume(self):
        def work():
            while not self._halt.wait(self.interval):
                self.step()

        for rank in self.ranks:
            self.write(rank, "".join(self.call_line(rank) for _ in range(max(self.calls) - self.calls[rank])))
        self._halt.clear()
        self._thread = threading.Thread(target=work, daemon=True)
        self._thread.start()
        return self

    def stop(self):
        self._halt.set()
        if self._thread:
            self._thread.join()

    def hang(self, missing):
        """Every other rank queues one more call."""
        self.stop()
        for rank in self.ranks:
            if rank != missing:
                self.write(rank, self.call_line(rank))

    def time_out(self, missing):
        self.hang(missing)
        for rank in self.ranks:
            if rank != missing:
                self.write(
                    rank,
                    f"[rank{rank}]:[E ProcessGroupNCCL.cpp:616] [Rank {rank}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum={self.calls[rank]}, OpType=ALLREDUCE, NumelIn=4096, NumelOut=4096, Timeout(ms)=600000) ran for 600029 milliseconds before timing out.\n",
                )

    def finish(self):
        self.stop()
        for rank in self.ranks:
            closed = f"comm 0x5500 rank {rank} nranks {len(self.ranks)} cudaDev {rank % 8} busId 19000 - Destroy COMPLETE"
            self.write(rank, self.nccl(rank, closed))
