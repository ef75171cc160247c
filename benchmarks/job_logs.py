"""Made-up logs with the mix of lines that real ones have, for speed.py.

Each function yields text without end, from a fixed seed. Numbers vary in value and in width, time goes on,
and some lines hold words or addresses that never come again, since caches would flatter a log without them.
"""

import itertools
import json
from datetime import UTC, datetime
from random import Random

START = 1_780_000_000
_VOCABULARY = (
    "the a of to and in is that it for as with was on be by at this from or which not are have one all answer "
    "question number first because then so we can find value total each two three how many what step given let "
    "model data time equal sum area cost day left more than"
)
WORDS = _VOCABULARY.split()


def _clock(when, layout="%Y-%m-%d %H:%M:%S"):
    return datetime.fromtimestamp(when, UTC).strftime(layout)


def _stamp(when):
    return f"{_clock(when)},{int(when % 1 * 1000):03}"


def _prose(rng, words):
    return " ".join(rng.choices(WORDS, k=words))


def _bar(title, done, total, seconds, unit="it"):
    filled = "█" * (10 * done // total)
    spent, left = (f"{int(n * seconds) // 60:02}:{int(n * seconds) % 60:02}" for n in (done, total - done))
    pace = f"{seconds:5.2f}s/{unit}" if seconds > 1 else f"{1 / seconds:5.2f}{unit}/s"
    return f"\r{title}{100 * done // total:3}%|{filled:10}| {done}/{total} [{spent}<{left}, {pace}]"


def _caught(prefix, error):
    frames = [
        ("/srv/job/report.py", 28, "push", "link.send(rows)"),
        (
            "/opt/venv/lib/python3.12/site-packages/requests/sessions.py",
            589,
            "request",
            "return self.send(prep)",
        ),
    ]
    lines = ["Traceback (most recent call last):"]
    for path, line, function, source in frames:
        lines += [f'  File "{path}", line {line}, in {function}', f"    {source}"]
    return "".join(f"{prefix}{line}\n" for line in [*lines, error])


def _trainer_start(rng):
    for _ in range(300):
        yield f" 0:   {'_'.join(rng.choices(WORDS, k=3)) + ' ':.<48} {rng.choice([None, True, 1024, 0.1])}\n"
    for task in range(16):
        yield (
            f"{task:2}: /opt/venv/lib/python3.12/site-packages/torch/amp/autocast_mode.py:266: "
            f"FutureWarning: {_prose(rng, 14)}\n"
        )
        yield f"{task:2}:   warnings.warn(\n"
    for done in range(200):
        yield _bar("Map: ", done, 200, rng.uniform(0.01, 0.02), " examples")
    yield "\n"


def trainer(start=START, seed=1):
    """Sixteen tasks under srun: a step line every few seconds, timers, samples of text, saves and evaluation."""
    rng, now = Random(seed), float(start)
    yield from _trainer_start(rng)
    for step in itertools.count(1):
        seconds = rng.uniform(2.95, 3.05)
        now += seconds
        log = f"[{_stamp(now)}] [INFO] [logging.py:96:log_dist]"
        yield (
            f" 0:  [{_clock(now)}] iteration {step:8}/ 1000000 | consumed samples: {step * 512:12} | elapsed time "
            f"per iteration (ms): {seconds * 1000:.1f} | learning rate: 3.000E-04 | global batch size:   512 | "
            f"lm loss: {rng.uniform(2, 3):.6E} | grad norm: {rng.uniform(0, 12):.3f} | number of nan iterations:   0 |\n"
        )
        yield (
            f" 0: {log} [Rank 0] time (ms) | forward: {rng.uniform(900, 1100):.2f} | backward: "
            f"{rng.uniform(1800, 2100):.2f} | optimizer: {rng.uniform(60, 120):.2f}\n"
        )
        for task in rng.sample(range(16), 4):
            yield (
                f"{task:2}: {log} rank={task} | memory allocated: {rng.uniform(8, 70):.2f} GB | tokens: "
                f"{rng.randrange(500, 16000)} | data wait: {round(rng.random(), 4)}\n"
            )
        if step % 10 == 0:
            yield f" 0: sample {step}: {_prose(rng, rng.randrange(10, 60))}\n"
        if step % 500 == 0:
            yield f" 0: saving checkpoint at iteration {step} to /data/run\n"
            for task in range(16):
                yield f"{task:2}: {log} [Torch] Saved /data/run/global_step{step}/rank_{task:02}_states.pt.\n"
            yield f" 0:   successfully saved checkpoint from iteration {step} to /data/run\n"
            yield "".join(_bar("Evaluating: ", done, 50, 0.03) for done in range(51)) + "\n"
        if step % 2000 == 0:
            yield _caught(" 0: ", "ConnectionResetError: [Errno 104] Connection reset by peer")


def server(start=START, seed=2):
    """vLLM under load: requests, some with their prompts, the access log, statistics and a refused request."""
    rng, now, api = Random(seed), float(start), "(APIServer pid=52110) "
    for number in itertools.count(1):
        now += rng.expovariate(4)
        log, request = f"{api}INFO {_clock(now, '%m-%d %H:%M:%S')}", f"chatcmpl-{rng.getrandbits(128):032x}"
        if number % 10 == 0:
            yield (
                f"{log} [logger.py:43] Received request {request}: prompt: "
                f"'{_prose(rng, rng.randrange(20, 120))}', params: SamplingParams(n=1, temperature=0.7, "
                "top_p=1.0, max_tokens=1024)\n"
            )
            yield f"{log} [async_llm.py:270] Added request {request}.\n"
        yield (
            f"{api}INFO:     10.0.{rng.randrange(4)}.{rng.randrange(250)}:{rng.randrange(32768, 61000)} - "
            '"POST /v1/chat/completions HTTP/1.1" 200 OK\n'
        )
        if number % 8 == 0:
            yield (
                f"{log} [loggers.py:259] Engine 000: Avg prompt throughput: {rng.uniform(0, 9000):.1f} tokens/s, Avg "
                f"generation throughput: {rng.uniform(0, 2000):.1f} tokens/s, Running: {rng.randrange(40)} reqs, Waiting: "
                f"{rng.randrange(3)} reqs, GPU KV cache usage: {rng.uniform(0, 99):.1f}%, "
                f"Prefix cache hit rate: {rng.uniform(0, 60):.1f}%\n"
            )
        if number % 3000 == 0:
            yield _caught(
                f"{log.replace('INFO', 'ERROR')} [serving.py:311] ", "ValueError: The prompt is too long."
            )


def _communicator(rng, rank, ranks, number):
    gpu, after = rank % 8, (rank + 1) % ranks
    who = f"comm {rng.getrandbits(47):#x} rank {rank} nranks {ranks} cudaDev {gpu} nvmlDev {gpu} "
    who += f"busId 1b000 commId {0xABCD0000 + number:#x}"
    yield f"ncclCommInitRankConfig {who} - Init START"
    yield f"Setting affinity for GPU {gpu} to ffff,ffffffff,00000000"
    yield "Trees " + " ".join(f"[{tree}] {after}/-1/-1->{rank}->{rank - 1}" for tree in range(8))
    yield "P2P Chunksize set to 131072"
    for channel in range(8):
        route = "[send] via NET/IB/7/GDRDMA" if gpu == 7 else "via P2P/CUMEM"
        yield f"Channel {channel:02}/0 : {rank}[{gpu}] -> {after}[{after % 8}] {route}"
        yield f"GPU Direct RDMA Enabled for GPU {rank} / HCA {channel} (distance 4 <= 5), read 1 mode Default"
        yield f"New proxy send connection {rng.randrange(200)} from local rank {gpu}, transport {channel % 3}"
        yield f"Connected to proxy localRank {gpu} -> connection {0x7F << 40 | rng.getrandbits(36):#x}"
    yield "Connected all rings, use ring PXN 0 GDR 1"
    yield "threadThresholds 8/8/64 | 128/8/64 | 512 | 512"
    yield f"ncclCommInitRankConfig {who} - Init COMPLETE"
    yield (
        f"Init timings - ncclCommInitRankConfig: rank {rank} nranks {ranks} total "
        f"{rng.uniform(0, 12):.2f} (kernels 0.21, bootstrap {rng.random():.2f})"
    )


def info(ranks=256, seed=3):
    """NCCL_DEBUG=INFO while a job makes one communicator after another, each in a new thread."""
    rng = Random(seed)
    for number in itertools.count():
        for rank in range(ranks):
            pid = 1000 * (seed + 1) + rank
            prefix = (
                f"{rank // 8:2}: gpu-{rank // 8:04}:{pid}:{pid + 1000 * (number + 1)} [{rank % 8}] NCCL INFO "
            )
            if not number:
                yield f"{prefix}Bootstrap: Using eth0:10.0.0.{rank // 8}<0>\n{prefix}Using network IB\n"
            yield "".join(
                f"{prefix}{message}\n" for message in _communicator(rng, rank, ranks, seed << 24 | number)
            )


def in_docker(line, when):
    time = f"{_clock(when, '%Y-%m-%dT%H:%M:%S')}.{int(when % 1 * 1e9):09}".rstrip("0").rstrip(".") + "Z"
    return json.dumps({"log": line, "stream": "stdout", "time": time}, separators=(",", ":")) + "\n"


def write(path, pieces, size):
    """Writes text until the file has about that many bytes."""
    with open(path, "wb") as file:
        for piece in pieces:
            size -= file.write(piece.encode())
            if size <= 0:
                break
    return path
