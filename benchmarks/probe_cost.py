"""Measures what the probe costs a job, and what reading it costs a sidecar. It fails if a target is missed.

python benchmarks/probe_cost.py [callbacks] [sidecar]
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))
from fabricwatch.probe.build import DEFAULT_FOLDER, library
from support.fake_sysfs import FakeSysfs

SOURCE = Path(__file__).with_name("probe_calls.c")
RANKS, WARM_UP, SECONDS = 8, 6, 24


def compiled(output, *flags):
    subprocess.run(["cc", "-O2", *flags, "-o", output, SOURCE, "-ldl"], check=True)
    return output


def callbacks(folder, caller):
    def nanoseconds(plugin):
        lines = subprocess.check_output([caller, plugin], text=True).splitlines()
        return {name: float(cost) for cost, name in (line.split(" ", 1) for line in lines)}

    empty = nanoseconds(compiled(folder / "empty.so", "-DEMPTY", "-shared", "-fPIC"))
    for name, cost in nanoseconds(library()).items():
        figure = f"{cost:.0f} ns, against an empty plugin's {empty[name]:.1f}"
        yield name, figure, "10 times, or 50 ns", cost <= max(10 * empty[name], 50)


def _usage(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    status = dict(line.split(":") for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK"), int(
        status["VmHWM"].split()[0]
    ) / 1024


def _watch(folder, caller, rate):
    """Returns the sidecar's share of a core, and its MiB, while the ranks make so many calls a second in all."""
    (files := folder / f"files-{rate}").mkdir()
    places = ["--probe", files, "--sysfs-root", folder / "sys", "--state-dir", folder / f"state-{rate}"]
    sidecar = [sys.executable, "-m", "fabricwatch", "run", *places, "--listen", "127.0.0.1:0"]
    processes = [subprocess.Popen(sidecar, stderr=subprocess.DEVNULL)]
    try:
        for rank in range(RANKS):
            command = [caller, library(), str(rank), str(rate // RANKS)]
            processes.append(subprocess.Popen(command, env={"FABRICWATCH_PROBE_DIR": files}))
        time.sleep(WARM_UP)
        before = _usage(processes[0].pid)[0]
        time.sleep(SECONDS)
        cpu, mib = _usage(processes[0].pid)
        assert len(list(files.iterdir())) == RANKS
        assert all(process.poll() is None for process in processes)
    finally:
        for process in processes:
            process.terminate()
            process.wait()
    return (cpu - before) / SECONDS, mib


def sidecar(folder, caller):
    sysfs = FakeSysfs(folder / "sys")
    for nic in range(RANKS):
        sysfs.add(f"mlx5_{nic}", f"rdma{nic}")
    share, mib = _watch(folder, caller, 2000)
    figure = f"{mib:.0f} MiB, {share:.1%} of a core"
    yield (
        "A sidecar polling 8 NICs and reading 8 ranks, at 2,000 calls a second in all",
        figure,
        "64 MiB, 3%",
        mib <= 64 and share <= 0.03,
    )
    share, mib = _watch(folder, caller, 2000 * RANKS)
    yield "The same at 2,000 on each rank", f"{mib:.0f} MiB, {share:.1%} of a core", "", True


def main():
    measures, missed = {"callbacks": callbacks, "sidecar": sidecar}, False
    with tempfile.TemporaryDirectory() as programs, tempfile.TemporaryDirectory(dir=DEFAULT_FOLDER) as memory:
        os.environ |= {"FABRICWATCH_PROBE_DIR": memory, "XDG_CACHE_HOME": programs}
        caller = compiled(Path(programs) / "probe_calls")
        for name in sys.argv[1:] or measures:
            for what, figure, target, met in measures[name](
                Path(programs if name == "callbacks" else memory), caller
            ):
                print(f"| {what} | {figure} | {target}{'' if met else ': **missed**'} |", flush=True)
                missed |= not met
    sys.exit(missed)


if __name__ == "__main__":
    main()
