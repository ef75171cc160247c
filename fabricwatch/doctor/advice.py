"""The variables that a job should add, for one version of NCCL.

A setting is left out if the environment has it, or if the job's logs show it at work.
"""

import os
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from fabricwatch import events as e
from fabricwatch.doctor.findings import Setting
from fabricwatch.doctor.folders import JOB_TAG, SITE_FOLDER
from fabricwatch.doctor.logs import Logs
from fabricwatch.doctor.versions import Version

INSPECTOR = "libnccl-profiler-inspector.so"
PROBE = "libfabricwatch-probe"
_INTERVAL = "NCCL_INSPECTOR_DUMP_THREAD_INTERVAL_MICROSECONDS"
_MAKE_FOLDER = 'mkdir -p "$NCCL_INSPECTOR_DUMP_DIR"'


@dataclass(frozen=True)
class Situation:
    nccl: Version | None
    torch: Version | None
    environment: Mapping[str, str]
    logs: Logs
    inspector: str | None = None  # the plugin's path, if it was found
    folder: str | None = None  # that the daemon follows

    def since(self, *version: int) -> bool:
        """An unknown version is taken to be recent. So is the patch of one given without it."""
        return not self.nccl or (*self.nccl, 999) >= version

    def needs(self, version: str) -> str:
        return "" if self.nccl else f" Needs NCCL {version} or later."

    def get(self, name: str) -> str:
        return self.environment.get(name, "")

    def number(self, name: str) -> int | None:
        return int(self.get(name)) if re.fullmatch(r"-?[0-9]{1,18}", self.get(name)) else None

    @property
    def has_nccl2(self) -> bool:
        """Whether PyTorch uses its rewritten NCCL backend: a choice in 2.14, and the default from 2.15."""
        chosen = self.number("TORCH_DIST_USE_NCCL2")
        if self.torch and self.torch >= (2, 15):
            return chosen != 0
        return chosen == 1 and (not self.torch or self.torch >= (2, 14))

    def exports(self, **wanted: str) -> list[str]:
        return [
            f"export {name}={shlex.quote(value)}" for name, value in wanted.items() if self.get(name) != value
        ]


def _selection(value: str) -> tuple[bool, list[str]]:
    """Whether one of NCCL's comma lists is inverted, and its names."""
    names = [name for name in value.upper().removeprefix("^").split(",") if re.fullmatch("[A-Z0-9_]+", name)]
    return value.startswith("^"), names


def _selects(value: str, name: str) -> bool:
    inverted, names = _selection(value)
    return (name in names or "ALL" in names) != inverted


def _info(s: Situation) -> Iterator[Setting]:
    if s.get("NCCL_DEBUG").upper() not in ("INFO", "TRACE") and not s.logs.kinds & {
        e.Communicator,
        e.Collective,
    }:
        yield Setting(
            "info", s.exports(NCCL_DEBUG="INFO"),
            "NCCL's errors, and which host, GPU and NIC each rank uses.",
            "Lines at start-up. Once connected it is silent, and it holds no timing.",
        )  # fmt: skip


def _collectives(s: Situation) -> Iterator[Setting]:
    default = ["INIT", *["BOOTSTRAP"] * s.since(2, 23), *["ENV"] * s.since(2, 16, 5)]
    # The variable replaces the default list, so that has to be spelled out.
    current = s.get("NCCL_DEBUG_SUBSYS") or ",".join(default)
    hides_end = s.since(2, 30)
    wanted = ["INIT", "COLL", *["DESTROY"] * hides_end]
    if all(_selects(current, name) for name in wanted):
        return
    calls = e.Collective in s.logs.kinds
    if calls and e.Communicator in s.logs.kinds and not (hides_end and s.nccl):
        return
    inverted, names = _selection(current)
    if inverted:
        kept = [name for name in names if name not in (*wanted, "ALL")]
        value = "^" + ",".join(kept) if kept else ",".join(dict.fromkeys(default + wanted))
    else:
        value = ",".join(dict.fromkeys(names + wanted))
    yield Setting(
        "collectives", s.exports(NCCL_DEBUG_SUBSYS=value),
        "COLL shows progress, the rank that holds up a hang, and mismatched calls."
        + " DESTROY shows the job's end, which NCCL 2.30 and later hide by default." * hides_end,
        "One line of about 200 bytes for each call on each rank. Replays of CUDA graphs print none.",
    )  # fmt: skip


def _timestamps(s: Situation) -> Iterator[Setting]:
    if not s.since(2, 26) or s.logs.stamped:
        return
    lines = (
        []
        if _selects(s.get("NCCL_DEBUG_TIMESTAMP_LEVELS"), "INFO")
        else s.exports(NCCL_DEBUG_TIMESTAMP_LEVELS="ALL")
    )
    if not s.get("NCCL_DEBUG_TIMESTAMP_FORMAT"):
        lines += s.exports(NCCL_DEBUG_TIMESTAMP_FORMAT="[%FT%T.%6f%z]_")
    yield Setting(
        "timestamps", lines,
        "A time and a zone on every line, so that stalls can be timed in a saved log." + s.needs("2.26"),
        "34 bytes a line. The time is that of queueing a call, not its latency.",
    )  # fmt: skip


def _files(s: Situation) -> Iterator[Setting]:
    path = s.get("NCCL_DEBUG_FILE")
    if not (("%h" in path and "%p" in path) or path.startswith("/dev/")):
        shared = " Processes that share the present path overwrite each other." if path else ""
        start = shlex.quote(os.path.join(s.folder or "", "nccl.%h.%p"))
        where = (
            "where the daemon and the Slurm epilog look"
            if s.folder
            else f"in the job's folder. The Slurm epilog looks there, and a daemon only if run.logs says so: make "
            f"{SITE_FOLDER}, or give --config"
        )
        yield Setting(
            "files", [f"export NCCL_DEBUG_FILE={start}{JOB_TAG}.log"],
            f"A file for each process, with no line torn, held back or lost, {where}.{shared}",
            "The files are never rotated. NCCL's warnings go only there, so give fabricwatch both them and "
            "the job's output.",
        )  # fmt: skip
    if not path and s.since(2, 13) and not s.get("PYTHONUNBUFFERED"):
        yield Setting(
            "unbuffered", s.exports(PYTHONUNBUFFERED="1"),
            "A Python job's output as it is written. Without a file, a hung rank can hold back NCCL's last lines.",
            "A write for each line.",
        )  # fmt: skip
    if "folded" in s.logs.losses:
        yield Setting(
            "ray", s.exports(RAY_DEDUP_LOGS="0"),
            "Every rank's lines: Ray folds those that differ only in their numbers.", "A longer driver log.",
        )  # fmt: skip


def _ras(s: Situation) -> Iterator[Setting]:
    if s.since(2, 24) and s.number("NCCL_RAS_ENABLE") == 0:
        counts = "Counts of collectives" if s.since(2, 28, 7) else "Counts of collectives, where they differ,"
        yield Setting(
            "ras", s.exports(NCCL_RAS_ENABLE="1"),
            f"{counts} and dead ranks, for fabricwatch run --ras localhost:28028." + s.needs("2.24"),
            "A thread in each process, and a port on localhost with no authentication.",
        )  # fmt: skip


def _probe(s: Situation) -> Iterator[Setting]:
    plugin = s.get("NCCL_PROFILER_PLUGIN")
    if not s.since(2, 27) or e.Timing in s.logs.kinds or PROBE in plugin or "inspector" in plugin.lower():
        return
    # NCCL loads one plugin, and a site that has built Inspector has made its choice.
    line = 'eval "$(fabricwatch probe env)"'
    yield Setting(
        "probe", [f"# In place of Inspector: {line}" if s.inspector and s.since(2, 28) else line],
        "Measured times and live positions, for fabricwatch run --probe /dev/shm: stragglers, compute against "
        "network, a stuck GPU or connection. It is built on first use, with a C compiler." + s.needs("2.27"),
        "A plugin inside the job, and 1.6 MB of /dev/shm for each process. It has not met a GPU, so try it on a "
        "short job first." + " It takes the place of the profiler plugin that is set now." * bool(plugin),
    )  # fmt: skip


def _inspector(s: Situation) -> Iterator[Setting]:
    if not s.since(2, 28) or e.Timing in s.logs.kinds or PROBE in s.get("NCCL_PROFILER_PLUGIN"):
        return
    lines, plugin, cost = [], s.get("NCCL_PROFILER_PLUGIN"), ""
    if "inspector" not in plugin.lower():
        cost = " It takes the place of the profiler plugin that is set now." if plugin else ""
        if s.inspector:
            lines += s.exports(NCCL_PROFILER_PLUGIN=s.inspector)
        else:
            folder = "plugins/profiler/inspector" if s.since(2, 29, 4) else "ext-profiler/inspector"
            lines += [
                f"# Not found here. To use it in place of the probe, build {folder} in NCCL's source, then:",
                f"# export NCCL_PROFILER_PLUGIN=/path/to/{INSPECTOR}",
            ]
    lines += s.exports(NCCL_INSPECTOR_ENABLE="1")
    # The default writes nothing. Before 2.30 the part below a second is slept a thousand times too short.
    if (s.number(_INTERVAL) or 0) < (1 if s.since(2, 30) else 1_000_000):
        lines += s.exports(**{_INTERVAL: "1000000"})
    if s.number("NCCL_INSPECTOR_PROM_DUMP"):
        lines += s.exports(NCCL_INSPECTOR_PROM_DUMP="0")
    if s.number("NCCL_INSPECTOR_DUMP_THREAD_ENABLE") == 0:
        lines += s.exports(NCCL_INSPECTOR_DUMP_THREAD_ENABLE="1")
    lines += _inspector_folder(s)
    volume = (
        "A record of about 500 bytes for each operation of 8 KiB or more, but only for the first of a group of calls"
        if s.since(2, 30)
        else "This version records only each communicator's latest collective in an interval, and no Send or Recv"
    )
    unconfirmed = " These names are confirmed up to NCCL 2.30.7." * bool(s.nccl and s.nccl > (2, 30, 7))
    yield Setting(
        "inspector", lines,
        "Measured times: percentiles, stragglers, compute against network. If no file appears, add PROFILE to "
        "NCCL_DEBUG_SUBSYS, which alone shows its errors." + s.needs("2.28"),
        f"A plugin inside the job, whose overhead is not measured here. {volume}. Under CUDA graphs its calls "
        "are not numbered. The files are never rotated." + cost + unconfirmed,
    )  # fmt: skip


def _inspector_folder(s: Situation) -> list[str]:
    """Names a folder that exists. Ranks race to make one that doesn't, and those that lose write nothing."""
    if given := s.get("NCCL_INSPECTOR_DUMP_DIR"):
        return [] if os.path.isdir(given) else [_MAKE_FOLDER]
    if s.folder:
        return s.exports(NCCL_INSPECTOR_DUMP_DIR=s.folder)
    return [f'export NCCL_INSPECTOR_DUMP_DIR="$PWD/nccl-inspector{JOB_TAG}"', _MAKE_FOLDER]


def _flight_recorder(s: Situation) -> Iterator[Setting]:
    if s.torch and s.torch < (2, 2):
        return
    size = s.number("TORCH_NCCL_TRACE_BUFFER_SIZE")
    if size is None and s.torch and s.torch >= (2, 9):
        size = s.number("TORCH_FR_BUFFER_SIZE")
    lines = [] if size else s.exports(TORCH_NCCL_TRACE_BUFFER_SIZE="2000")
    lines += s.exports(TORCH_NCCL_DUMP_ON_TIMEOUT="1")
    if s.has_nccl2:
        lines += s.exports(TORCH_FR_DUMP_ON_TIMEOUT="1")
    if not s.get("TORCH_NCCL_DEBUG_INFO_TEMP_FILE") and not s.get("TORCH_FR_DUMP_TEMP_FILE"):
        lines += [f"export TORCH_NCCL_DEBUG_INFO_TEMP_FILE=nccl_trace{JOB_TAG}_rank_"]
    yield Setting(
        "flight_recorder", lines,
        "On a timeout, a dump from each rank of what it had queued and not finished, in the job's folder."
        + " Needs PyTorch 2.2 or later." * (not s.torch)
        + " With PyTorch's nccl2 backend, a rank that never made the call leaves none." * s.has_nccl2,
        "A ring of recent collectives in each process's memory. The dump comes with the timeout, which is "
        "10 minutes by default.",
    )  # fmt: skip


def advise(situation: Situation) -> list[Setting]:
    steps = (_info, _collectives, _timestamps, _files, _ras, _probe, _inspector, _flight_recorder)
    return [setting for step in steps for setting in step(situation) if setting.lines]
