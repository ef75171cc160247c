"""A quick look at a saved file, for the signs of which job it belongs to. Nothing here reads a line's meaning."""

import re
from collections.abc import Sequence
from contextlib import closing, suppress
from datetime import tzinfo
from typing import Literal

from msgspec import Struct

from fabricwatch.drivers.blocks import keep_freed_blocks
from fabricwatch.errors import FabricwatchError
from fabricwatch.events import short_host
from fabricwatch.parsing.forms import DUMP, HEAD, TRACE, form_of
from fabricwatch.parsing.job import probe_file
from fabricwatch.parsing.lines.stamps import first_full_stamp
from fabricwatch.sources.logs.unpack import Input
from fabricwatch.state import naming
from fabricwatch.text import decode

SCANNED = 1 << 20  # bytes of each file
WORTH_SHARING = 32 * SCANNED  # bytes; less is scanned sooner than workers could start
MAX_IDS = 256
ID_DIGITS = 14  # Inspector prints no more of a communicator's id
MOSTLY = 0.9

# "nccl" has NCCL's lines only, and "console" is any other output of a job. A "report" is about one job at one
# moment, such as a dump. "telemetry" is about hosts and switches, and so about every job on them.
Kind = Literal["console", "nccl", "timing", "report", "telemetry"]

_COMM_ID = re.compile(r"commId 0x([0-9a-f]{1,16})\b")
_REPORTED_ID = re.compile(r'(?:"(?:id|hash)": ?"(?:0x)?|#\d+-\d+ \()([0-9a-f]{1,16})\b')
_NCCL_PROCESS = re.compile(r"([\w.-]{1,64}):(\d{1,9}):\d{1,9} \[-?\d+\] ")
_TIMED_PROCESS = re.compile(r'"hostname": ?"([^"]{1,255})", ?"pid": ?(\d{1,9})')
_FAILED_CHILD = re.compile(
    r"  host +: ([\w.-]{1,255})\s+rank +: .{1,40}\s+exitcode +: \S{1,6} \(pid: (\d{1,9})\)"
)
_LABELLED = re.compile(r"\[rank(\d{1,7})\]:(?! *Traceback| *File |   )(.{0,160})")
_SLURM_ID = re.compile(r"(?:\*\*\* (?:JOB|STEP) |StepId=)(\d{1,10})")
_REPORT_WORDS = (
    '"communicators"',
    '"communicators_count"',
    "\nCommunicators...",
    "\nJob summary",
    "\nPython v3.",
)
_TELEMETRY = re.compile(
    r'^(?:# (?:HELP|TYPE) |\w+\{\w+=".*\} \S|\{"kind": ?"(?:counter|buffer|link|gpu|neighbour)")', re.M
)
_KERNEL = re.compile(r"NVRM: |mlx5_core |\bkernel: ")
_PATH_TIME = re.compile(r"(?<!\d)(20\d\d)-?(\d\d)-?(\d\d)[-_T/ ](\d\d)[-:_]?(\d\d)")


class Fingerprint(Struct):
    kind: Kind = "console"
    number: str | None = None  # its scheduler's id for the job
    ids: frozenset[str] = frozenset()  # of communicators
    process: str | None = None  # the first that it names, as host:pid
    ranks: dict[int, str] = {}  # the first thing that each rank says under its label
    started: float | None = None
    head: int = 0  # the same for files that begin alike


def fingerprints(files: Sequence[Input], zone: tzinfo | None, cores: int) -> list[Fingerprint]:
    """Looks at each file, on all cores if there is much to look at."""
    keep_freed_blocks()
    if cores == 1 or sum(min(file.reader.size() or 0, SCANNED) for file in files) < WORTH_SHARING:
        return [_fingerprint(file, zone) for file in files]
    from fabricwatch.drivers.lanes import Lanes

    with closing(Lanes(lambda at: _fingerprint(files[at], zone))) as lanes:
        starts = [lanes.add() for _ in range(cores)]
        answers = [starts[at % cores](at) for at in range(len(files))]
        return [lanes.result(answer) for answer in answers]


def _fingerprint(file: Input, zone: tzinfo | None) -> Fingerprint:
    data = b""
    with suppress(FabricwatchError):
        if reader := file.reader.reopen():
            data = reader.peek(2 * HEAD)
            data = data if data.startswith(b'{"header"') else reader.peek(SCANNED)
    found = Fingerprint(number=naming.job_number(file.name), head=hash(data[:HEAD].partition(b"\n")[0]))
    if not file.reader.is_text and form_of(data[:HEAD]) in (DUMP, TRACE):
        found.kind = "report"
        return found
    if data.startswith(probe_file.MAGIC):
        found.kind = "timing"
        with suppress(ValueError):
            found.process, names = probe_file.identity(data)
            found.ids = _ids([name.removeprefix("0x") for name in names])
        return found
    text = decode(data)
    head = text[: 2 * HEAD]
    if head.startswith('{"header"') or any(words in f"\n{head}" for words in _REPORT_WORDS):
        found.kind = "timing" if head.startswith('{"header"') else "report"
        found.ids = _ids(_REPORTED_ID.findall(head))
        found.process = _process(_TIMED_PROCESS.search(head))
        return found
    found.ids = _ids(_COMM_ID.findall(text))
    if (first := text.find(" NCCL INFO ")) >= 0:
        found.process = _process(_NCCL_PROCESS.search(text, text.rfind("\n", 0, first) + 1, first + 1))
    if first >= 0 and head.count(" NCCL ") >= MOSTLY * head.count("\n") and "[rank" not in text:
        found.kind = "nccl"
    elif first < 0 and (_TELEMETRY.search(head) or len(_KERNEL.findall(head)) * 2 > head.count("\n")):
        found.kind = "telemetry"
    else:
        _read_console(found, file.name, text, zone)
    return found


def _ids(hashes: list[str]) -> frozenset[str]:
    return frozenset(digits.lstrip("0")[:ID_DIGITS] for digits in list(dict.fromkeys(hashes))[:MAX_IDS])


def _process(match: re.Match[str] | None) -> str | None:
    return f"{short_host(match[1])}:{match[2]}" if match else None


def _read_console(found: Fingerprint, name: str, text: str, zone: tzinfo | None) -> None:
    found.ranks = {int(rank): words.strip() for rank, words in reversed(_LABELLED.findall(text))}
    found.process = found.process or _process(_FAILED_CHILD.search(text))
    if not found.number and ("*** " in text or "StepId=" in text) and (match := _SLURM_ID.search(text)):
        found.number = match[1]
    # One rank's stderr can be empty until the job fails, so its first stamp says nothing about the start.
    if any(map(naming.names_a_part, name.split("/")[-2:])):
        return
    if in_path := _PATH_TIME.search(name):
        found.started = first_full_stamp("{}-{}-{} {}:{}:00".format(*in_path.groups()), zone)
    found.started = found.started or first_full_stamp(text[: 2 * HEAD], zone)
