"""Small trees of Slurm logs with their accounting, and the review of them."""

from datetime import UTC, datetime

from fabricwatch.config import Config
from fabricwatch.review.reading import one_by_one, review
from support.scenes import T0, stamp

UTC_CONFIG = Config(timezone="UTC")
HEADER = "JobID|JobName|User|State|ExitCode|NodeList|FailedNode|AllocTRES|Eligible|Start|End"


def started(hosts, second=0, identity=1):
    """NCCL's Init lines, for one rank on each host."""
    return [
        f"{stamp(second)} {host}:{identity}:1 [0] NCCL INFO ncclCommInitRank comm 0x55d0 rank {rank} nranks {len(hosts)} "
        f"cudaDev 0 nvmlDev 0 busId 1b000 commId {0xA000 + identity:#x} - Init COMPLETE"
        for rank, host in enumerate(hosts)
    ]


def save(number, began, ended):
    return [
        f"{stamp(began)} saving checkpoint at iteration {number} to /ckpt",
        f"{stamp(ended)} successfully saved checkpoint from iteration {number}",
    ]


def raised(error, second, rank=0):
    lines = "Traceback (most recent call last):", '  File "train.py", line 9, in main', error
    return [f"{stamp(second)} [rank{rank}]: {line}" for line in lines]


def slurm_time(second):
    return datetime.fromtimestamp(T0 + second, UTC).strftime("%Y-%m-%dT%H:%M:%S")


def row(job, state, start, end, nodes="n[1-2]", user="vision", failed="", gpus=2, name="train"):
    times = "|".join(map(slurm_time, (start - 30, start, end)))
    resources = f"cpu=8,gres/gpu={gpus}" if gpus else "cpu=8"
    return f"{job}|{name}|{user}|{state}|{int(state == 'FAILED')}:0|{nodes}|{failed}|{resources}|{times}"


def write(folder, logs, rows=()):
    for name, lines in (logs | ({"sacct.txt": [HEADER, *rows]} if rows else {})).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("".join(f"{line}\n" for line in lines))
    return folder


def reviewed(folder, logs=None, rows=(), run=one_by_one):
    return review([write(folder, logs or {}, rows)], [], UTC_CONFIG, run)
