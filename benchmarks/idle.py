"""Shows that what is over costs the real daemon nothing: closed communicators, and finished logs.

python benchmarks/idle.py [--communicators 5000] [--logs 2000] [--seconds 30]

Exits 1 if memory or the saved state grows with the communicators, or if the finished logs cost 1% of a core.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from support.daemon_process import Daemon
from support.fake_job import FakeJob

MIB = 1 << 20
AT_ONCE = 250
MOST_GROWTH = 1.05  # of memory, from the first tenth of the communicators to the last
MOST_CPU = 0.01


def memory(daemon):
    return daemon.metric("process_resident_memory_bytes") / MIB


def cpu_seconds(daemon):
    """Reads the process's CPU time from outside, since a scrape would add to it."""
    fields = Path(f"/proc/{daemon.process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def make_and_destroy(job, numbers):
    size = len(job.ranks)
    for rank in job.ranks:
        lines = []
        for number in numbers:
            # An allocator gives the same few addresses again and again.
            address = f"0x77{number % 3}0"
            place = f"comm {address} rank {rank} nranks {size} cudaDev {rank}"
            init = (
                f"ncclCommInitRankConfig {place} nvmlDev {rank} busId 19000 commId 0xcd{number:014x} - Init"
            )
            lines += [job.nccl(rank, f"{init} START"), job.nccl(rank, f"{init} COMPLETE")]
            lines += [job.call_line(rank).replace("0x5500", address)]
            lines += [job.nccl(rank, f"{place} busId 19000 - Destroy COMPLETE")]
        job.write(rank, "".join(lines))


def communicators(folder, count):
    job, measured = FakeJob(folder / "logs", ranks=8).begin(), []
    with Daemon(folder, "--logs", folder / "logs") as daemon:
        for numbers in (range(count // 10), range(count // 10, count)):
            for first in numbers[::AT_ONCE]:
                make_and_destroy(job, range(first, min(first + AT_ONCE, numbers.stop)))
                job.step()
                daemon.wait_until(
                    lambda: daemon.metric("events_total", kind="collective") == sum(job.calls), "the calls"
                )
            resident = memory(daemon)
            measured.append((numbers.stop, resident))
        daemon.stop()
        state = (daemon.state / "state.json").stat().st_size
    for made, resident in measured:
        print(f"{made:6,} communicators of 8 ranks: {resident:.1f} MiB")
    print(f"       the saved state is then {state / 1024:.0f} KiB")
    return measured[1][1] < MOST_GROWTH * measured[0][1] and state < MIB


def idle_beside(folder, count, seconds):
    """Returns the share of a core that the daemon takes beside that many finished logs, and its memory."""
    calls = 0
    for number in range(count // 2):
        job = FakeJob(folder / "logs", number=number).begin()
        for _ in range(12):
            job.step()
        job.finish()
        calls += sum(job.calls)
    with Daemon(folder, "--logs", folder / "logs") as daemon:
        daemon.wait_until(
            lambda: (daemon.metric("events_total", kind="collective") or 0) == calls, "the logs"
        )
        time.sleep(12)  # the first tidying and saving
        before = cpu_seconds(daemon)
        time.sleep(seconds)
        return (cpu_seconds(daemon) - before) / seconds, memory(daemon)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--communicators", type=int, default=5000)
    parser.add_argument("--logs", type=int, default=2000)
    parser.add_argument("--seconds", type=float, default=30)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        is_flat = communicators(Path(scratch, "communicators"), args.communicators)
        for count in (2, args.logs):
            share, resident = idle_beside(Path(scratch, str(count)), count, args.seconds)
            print(f"{count:6,} finished logs: {share:.2%} of a core, {resident:.1f} MiB")
    return not is_flat or share >= MOST_CPU


if __name__ == "__main__":
    sys.exit(main())
