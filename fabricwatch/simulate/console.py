"""What Megatron-LM, PyTorch, torchrun and the kernel print.

Their own stamps name no zone. Unless such stamps are asked for, the lines take the layouts that have
no stamp, and get the time from a container runtime's prefix.
"""

from collections.abc import Sequence

from fabricwatch.simulate.cluster import Cluster, Rank
from fabricwatch.simulate.job import NEVER, P2P, Call, Timeline
from fabricwatch.simulate.options import Options
from fabricwatch.simulate.output import KERNEL_LOG, TRAIN_LOG, Output, contained, precise, whole

_BATCH = 512
_OP_TYPES = {"AllGather": "_ALLGATHER_BASE", "ReduceScatter": "_REDUCE_SCATTER_BASE"}
_NCCL_ERRORS = {
    2: (
        "unhandled system error (run with NCCL_DEBUG=INFO for details)",
        "ncclSystemError: System call (e.g. socket, malloc) or external library call failed or device error.",
    ),
    3: (
        "internal error - please report this issue to the NCCL developers",
        "ncclInternalError: Internal check failed.",
    ),
    5: (
        "invalid usage (run with NCCL_DEBUG=WARN for details)",
        "ncclInvalidUsage: This usually reflects invalid usage of NCCL library.",
    ),
    6: (
        "remote process exited or there was a network error",
        "ncclRemoteError: A call failed possibly due to a network error "
        "or a remote process exiting prematurely.",
    ),
}


def elements(call: Call) -> tuple[int, int]:
    """The sizes of a call's input and output."""
    total = call.count * len(call.comm.ranks)
    return (
        total if call.name == "ReduceScatter" else call.count,
        total if call.name == "AllGather" else call.count,
    )


class Console:
    def __init__(self, options: Options, cluster: Cluster, output: Output) -> None:
        self.options, self.cluster, self.output = options, cluster, output

    def say(self, rank: Rank, at: float, text: str, stream: str = "stderr") -> None:
        text = text if self.options.zoneless else contained(at + rank.host.skew, text, stream)
        self.output.add(TRAIN_LOG, at, rank.host, text)

    def _trainer(self, rank: Rank, at: float, text: str) -> None:
        if self.options.trainer:
            stamp = (
                f" [{precise(at + rank.host.skew, '%Y-%m-%d %H:%M:%S')}] " if self.options.zoneless else ""
            )
            self.say(rank, at, stamp + text.removeprefix(" " if stamp and "|" in text else ""), "stdout")

    def steps(self, timeline: Timeline, total: int) -> None:
        last = self.cluster.ranks[-1]
        for step, at in enumerate(timeline.marks[1:], 1):
            began = timeline.saved.get(step - 1, timeline.marks[step - 1])
            self._trainer(
                last,
                at,
                f" iteration {step:8}/{total:8} | consumed samples: {step * _BATCH:12} | "
                f"elapsed time per iteration (ms): {(at - began) * 1000:.1f} | learning rate: 3.000000E-04 | "
                f"global batch size: {_BATCH:5} | lm loss: {2.4 + 8 / step**0.4:.6E} | loss scale: 1.0 | "
                f"grad norm: {0.3 + 2 / step:.3f} |",
            )
        if self.options.trainer and len(timeline.marks) > 1:
            self.output.progressed(timeline.marks[-1] + last.host.skew)

    def save(self, step: int, began: float, ended: float) -> None:
        first, recent = self.cluster.ranks[0], self.options.zoneless
        place = f"iteration {step:7} to /checkpoints/run"
        self._trainer(first, began + 5e-4, f"saving checkpoint at {place}{' in torch_dist format' * recent}")
        if ended < NEVER:
            self._trainer(
                first, ended, f"  successfully saved checkpoint {'from' if recent else 'at'} {place}"
            )

    def done(self, at: float) -> None:
        first = self.cluster.ranks[0]
        if self.options.trainer:
            date = whole(at + first.host.skew, "%Y-%m-%d %H:%M:%S")
            self.say(first, at, f"[after training is done] datetime: {date} ", "stdout")

    def allocator_retries(self, rank: Rank, at: float, count: int) -> None:
        row = f"|            CUDA OOMs: 0            |        cudaMalloc retries: {count:<9} |"
        self.say(rank, at, f"[rank{rank.index}]: {row}", "stdout")

    def _torch(self, rank: Rank, at: float, line: int, text: str) -> None:
        clock = at + rank.host.skew
        # The fraction is that of the monotonic clock, so it says nothing about the order of lines.
        fraction = int((at + rank.pid / 7919) % 1 * 1e6) * 1000 + rank.pid % 1000
        stamp = f"{whole(clock, '%m%d %H:%M:%S').lstrip('0')}.{fraction:09}" if self.options.zoneless else ""
        self.say(rank, at, f"[rank{rank.index}]:[E{stamp} ProcessGroupNCCL.cpp:{line}] {text}")

    def _tag(self, rank: Rank, call: Call) -> str:
        comm = call.comm
        local, place = list(rank.comms).index(comm.role), comm.ranks.index(rank.index)
        if self.options.zoneless:
            return f"[PG ID {local} PG GUID {comm.number}{'(default_pg)' * (local == 0)} Rank {place}]"
        return f"[PG {comm.number} Rank {place}]"

    def timeout(self, rank: Rank, calls: Sequence[Call], stuck: Call, at: float) -> None:
        alike = [c for c in calls if c.comm is stuck.comm and (c.name in P2P) == (stuck.name in P2P)]
        done = sum(c.finished < NEVER for c in alike)
        size_in, size_out = elements(stuck)
        caught = (
            f"[Rank {stuck.comm.ranks.index(rank.index)}] Watchdog caught collective operation timeout: "
            f"WorkNCCL(SeqNum={done + 1}, OpType={_OP_TYPES.get(stuck.name, stuck.name.upper())}, "
            f"NumelIn={size_in}, NumelOut={size_out}, Timeout(ms)={self.options.timeout * 1000:.0f}) "
            f"ran for {(at - stuck.queued) * 1000:.0f} milliseconds before timing out."
        )
        if self.options.zoneless:
            status = (
                f" failure detected by watchdog at work sequence id: {done + 1} "
                f"PG status: last enqueued work: {len(alike)}, last completed work: {done}"
            )
        else:
            status = (
                f"Timeout at NCCL work: {done + 1}, last enqueued NCCL work: {len(alike)}, "
                f"last completed NCCL work: {done}."
            )
        self._torch(rank, at, 616, caught)
        self._torch(rank, at, 1785, f"{self._tag(rank, stuck)} {status}")
        self._torch(rank, at + 2, 636, "To avoid data inconsistency, we are taking the entire process down.")

    def dump_signal(self, rank: Rank, calls: Sequence[Call], at: float, noticed_by: Rank) -> None:
        """Every rank says this, and the numbers are the default group's whichever group hung."""
        world = [c for c in calls if c.comm.role == "world"]
        tag = self._tag(rank, world[0])
        if self.options.zoneless:
            origin = "this local rank" if rank is noticed_by else f" rank {noticed_by.index}"
            self._torch(
                rank,
                at,
                1484,
                f"{tag} Received a dump signal due to a collective timeout from {origin} and we will try our "
                f"best to dump the debug info. Last enqueued NCCL work: {len(world)}, "
                f"last completed NCCL work: {sum(c.finished < NEVER for c in world)}.",
            )
        self._torch(rank, at, 1291, f"{tag} ProcessGroupNCCL preparing to dump debug info.")

    def exception(self, rank: Rank, at: float, text: str) -> None:
        lines = ["Traceback (most recent call last):", '  File "pretrain_gpt.py", line 212, in <module>']
        self.say(rank, at, "\n".join(f"[rank{rank.index}]: {line}" for line in lines + text.split("\n")))

    def nccl_error(self, rank: Rank, at: float, version: str, result: int, last: str) -> None:
        summary, detail = _NCCL_ERRORS[result]
        self.exception(
            rank,
            at,
            "torch.distributed.DistBackendError: NCCL error in: "
            "torch/csrc/distributed/c10d/ProcessGroupNCCL.cpp:1970, "
            f"{summary}, NCCL version {version}\n{detail}\nLast error:\n{last}",
        )

    def launcher(self, rank: Rank, at: float, code: int) -> None:
        """torchrun sees a worker exit, ends the others on its host, and reports."""

        def lead(level: str) -> str:
            if not self.options.zoneless:
                return f"{level}:torch.distributed.elastic.multiprocessing.api:"
            stamp = precise(at + rank.host.skew, "%m%d %H:%M:%S")
            return f"{level[0]}{stamp} {rank.pid - 40} torch/distributed/elastic/multiprocessing/api.py:869] "

        others = (other for other in self.cluster.on(rank.host) if other is not rank)
        name = {-9: "SIGKILL", -11: "SIGSEGV"}.get(code)
        lines = [
            *(f"{lead('WARNING')}Sending process {other.pid} closing signal SIGTERM" for other in others),
            f"{lead('ERROR')}failed (exitcode: {code}) local_rank: {rank.local} (pid: {rank.pid}) "
            "of binary: /usr/bin/python3",
            "Root Cause (first observed failure):",
            "[0]:",
            f"  time      : {whole(at + rank.host.skew, '%Y-%m-%d_%H:%M:%S')}",
            f"  host      : {rank.host.name}",
            f"  rank      : {rank.index} (local_rank: {rank.local})",
            f"  exitcode  : {code} (pid: {rank.pid})",
            "  error_file: <N/A>",
        ]
        if name:
            lines.append(f"  traceback : Signal {-code} ({name}) received by PID {rank.pid}")
        self.say(rank, at, "\n".join(lines))

    def xid(self, rank: Rank, at: float) -> None:
        stamp = whole(
            at + rank.host.skew, "%b %d %H:%M:%S" if self.options.zoneless else "%Y-%m-%dT%H:%M:%S+0000"
        )
        text = f"Xid (PCI:0000:{rank.bus:02x}:00): 79, pid='<unknown>', name=<unknown>, "
        text += "GPU has fallen off the bus."
        self.output.add(KERNEL_LOG, at, rank.host, f"{stamp} {rank.host.name} kernel: NVRM: {text}")
