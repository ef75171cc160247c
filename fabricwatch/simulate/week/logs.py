"""What Slurm, NCCL, Megatron-LM and PyTorch print for a planned run. No stamp names its zone."""

from collections.abc import Iterator
from random import Random

from fabricwatch.simulate.output import precise, whole
from fabricwatch.simulate.week.plan import DYING, WATCHDOG, Fate, Run, Week, WeekOptions

_SLURM_TIME = "%Y-%m-%dT%H:%M:%S"
_ERRORS: dict[Fate, str] = {
    "out_of_memory": "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {number}.00 MiB.",
    "exception": "ValueError: sample {number} is longer than the model's context",
    "loop": "KeyError: 'position_ids'",
    "cuda_error": "RuntimeError: CUDA error: unspecified launch failure",
    "ecc_error": "RuntimeError: CUDA error: uncorrectable ECC error encountered",
}
_CANCELLATIONS: dict[Fate, str] = {
    "time_limit": "TIME LIMIT",
    "preempted": "PREEMPTION",
    "node_failure": "NODE FAILURE",
}
_STATES: dict[Fate, str] = {
    "completed": "COMPLETED|0:0", "slow": "COMPLETED|0:0", "time_limit": "TIMEOUT|0:15",
    "preempted": "PREEMPTED|0:15", "node_failure": "NODE_FAIL|1:0",
}  # fmt: skip


def _stamp(at: float) -> str:
    return f"[{precise(at, '%Y-%m-%d %H:%M:%S')}]"


def log_of(run: Run, options: WeekOptions) -> str:
    rng = Random(f"{options.seed} {run.number} {run.start}")
    pid = rng.randint(2000, 60000)
    ranks = [(host, pid + gpu, gpu) for host in run.hosts for gpu in range(options.gpus)]
    head = [f"{_stamp(run.start + 1)} INFO starting pretrain_gpt.py on {len(ranks)} GPUs", *_nccl(ranks, rng)]
    tail, at = [], float(run.start + run.startup)
    for line in range(1, run.lines + 1):
        at += run.span(line)
        tail.append(_step(run, line, at))
        if run.saves_after(line):
            place = f"iteration {line * run.steps_per_line:7} to /checkpoints/{run.user}/{run.number}"
            tail.append(f" {_stamp(at)} saving checkpoint at {place} in torch_dist format")
            at += run.save_seconds
            tail.append(f" {_stamp(at)}   successfully saved checkpoint from {place}")
    tail += _ending(run, ranks, at, rng)
    room = options.log_bytes - sum(len(line) + 1 for line in (*head, *tail))
    return "".join(f"{line}\n" for line in (*head, *_channels(ranks, room), *tail))


def _nccl(ranks: list[tuple[str, int, int]], rng: Random) -> Iterator[str]:
    identity = rng.getrandbits(64)
    for rank, (host, pid, gpu) in enumerate(ranks):
        who, address = f"{host}:{pid}:{pid} [{gpu}] NCCL INFO", f"eth0:10.0.{rank // 250}.{rank % 250 + 1}<0>"
        yield f"{who} NCCL version 2.27.7+cuda12.9"
        yield f"{who} NET/IB : Using [0]mlx5_{gpu}:1/RoCE [RO]; OOB {address}"
        yield f"{who} Using network IB"
        yield (
            f"{who} ncclCommInitRankConfig comm {0x55D0000 + pid:#x} rank {rank} nranks {len(ranks)} cudaDev {gpu} "
            f"nvmlDev {gpu} busId {gpu + 1:x}b000 commId {identity:#x} - Init COMPLETE"
        )


def _channels(ranks: list[tuple[str, int, int]], room: int) -> Iterator[str]:
    number = 0
    while room > 0:
        channel, rank = divmod(number, len(ranks))
        (host, pid, gpu), after = ranks[rank], (rank + 1) % len(ranks)
        via = "via P2P/CUMEM" if ranks[after][0] == host else "[send] via NET/IB/0/GDRDMA"
        link = f"{rank}[{gpu}] -> {after}[{ranks[after][2]}] {via}"
        yield (line := f"{host}:{pid}:{pid + 90} [{gpu}] NCCL INFO Channel {channel % 32:02}/0 : {link}")
        number, room = number + 1, room - len(line) - 1


def _step(run: Run, line: int, at: float) -> str:
    step, milliseconds = line * run.steps_per_line, 1000 * run.span(line) / run.steps_per_line
    return (
        f" {_stamp(at)} iteration {step:8}/{run.planned * run.steps_per_line:8} | "
        f"elapsed time per iteration (ms): {milliseconds:.1f} | lm loss: {2.4 + 8 / step**0.4:.3f} |"
    )


def _ending(run: Run, ranks: list[tuple[str, int, int]], at: float, rng: Random) -> Iterator[str]:
    rank = rng.choice([rank for rank, (host, _, _) in enumerate(ranks) if host == run.culprit])
    if run.fate == "timeout":
        at += WATCHDOG
        for waiter in range(len(ranks)):
            yield (
                f"[rank{waiter}]:[E{whole(at, '%m%d %H:%M:%S').lstrip('0')}.{rng.randrange(10**9):09} "
                f"ProcessGroupNCCL.cpp:616] [Rank {waiter}] Watchdog caught collective operation timeout: "
                f"WorkNCCL(SeqNum={run.lines * run.steps_per_line * 9 + 1}, OpType=ALLREDUCE, NumelIn=8, NumelOut=8, "
                f"Timeout(ms)={WATCHDOG}000) ran for {WATCHDOG}012 milliseconds before timing out."
            )
        yield f"srun: error: {run.hosts[0]}: task 0: Exited with exit code 1"
    elif error := _ERRORS.get(run.fate):
        yield f"[rank{rank}]: Traceback (most recent call last):"
        yield f'[rank{rank}]:   File "pretrain_gpt.py", line 212, in <module>'
        yield f"[rank{rank}]: {error.format(number=rng.randint(100, 999))}"
        yield (
            f"E{precise(at + 2, '%m%d %H:%M:%S')} {ranks[rank][1] - 40} torch/distributed/elastic/multiprocessing/"
            f"api.py:869] failed (exitcode: 1) local_rank: {ranks[rank][2]} (pid: {ranks[rank][1]}) of binary: python3"
        )
    elif why := _CANCELLATIONS.get(run.fate):
        if run.fate == "node_failure":
            at += DYING
            yield f"srun: error: Node failure on {run.culprit}"
        yield (
            f"slurmstepd: error: *** JOB {run.number} ON {run.hosts[0]} CANCELLED AT {whole(at + 1, _SLURM_TIME)} "
            f"DUE TO {why} ***"
        )
    else:
        yield f"[after training is done] datetime: {whole(at + 1, '%Y-%m-%d %H:%M:%S')} "


def sacct(week: Week) -> str:
    rows = ["JobID|JobName|User|Partition|State|ExitCode|NodeList|FailedNode|AllocTRES|Eligible|Start|End"]
    for run, following in zip(week.runs, [*week.runs[1:], None], strict=True):
        state = (
            "REQUEUED|1:0"
            if following and following.number == run.number
            else _STATES.get(run.fate, "FAILED|1:0")
        )
        numbers, size = ",".join(host.rpartition("-")[2] for host in run.hosts), len(run.hosts)
        times = "|".join(whole(at, _SLURM_TIME) for at in (run.start - run.queued, run.start, run.end))
        rows.append(
            f"{run.number}|pretrain|{run.user}|gpu|{state}|{f'gpu-[{numbers}]' if size > 1 else run.hosts[0]}|"
            f"{run.culprit * (run.fate == 'node_failure')}|"
            f"cpu={96 * size},gres/gpu={week.options.gpus * size},node={size}|{times}"
        )
    return "".join(f"{row}\n" for row in rows)
