"""Time stamps as NCCL, PyTorch, trainers, launchers and the kernel write them.

When daylight saving ends, an hour of local times occurs twice. Reading both as the first would put an hour's
silence after them. So such a stamp takes the reading that keeps its source's time moving forward. A source that
begins within that hour takes the later one: if that is wrong, its time steps back, which is no stall.
"""

import re
from datetime import UTC, datetime, timedelta, timezone, tzinfo

import msgspec

_MONTHS = "Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec"
_CLOCK = r"(?P<clock>\d\d:\d\d:\d\d)"
# This starts at the colon after the hour, since a pattern with a fixed first letter is found quickly.
TIME_OF_DAY = re.compile(r":(?<=\d\d:)\d\d:\d\d", re.ASCII)
FULL = (
    rf"(?P<year>\d{{4}})[-/](?P<month>\d\d)[-/](?P<day>\d\d)[T _]{_CLOCK}(?:[.,](?P<fraction>\d{{1,9}}))?"
    r"(?P<zone>Z| ?[+-]\d\d:?\d\d(?!\d)| UTC)?"
)
_FULL = re.compile(rf"(?<![\w/.=-]){FULL}", re.ASCII)
_EPOCH = re.compile(r"(?:^|\[)([12]\d{9})(?:\.(?P<fraction>\d{1,9}))?(?:[\] ]|$)", re.ASCII)
# glog's and vLLM's, which follow the level. PyTorch's fraction comes from the monotonic clock, so it is left out.
_AFTER_LEVEL = re.compile(
    r"(?:^|\[|\s)(?:[IWEF](?=\d{3})|(?:DEBUG|INFO|WARNING|ERROR|CRITICAL) (?=\d\d-))"
    rf"(?P<month>\d\d?)-?(?P<day>\d\d) {_CLOCK}",
    re.ASCII,
)
_SYSLOG = re.compile(
    rf"\[?(?:\w{{3}} )?(?P<month>{_MONTHS}) +(?P<day>\d\d?) {_CLOCK}(?: (?P<year>\d{{4}})\])?", re.ASCII
)
_ENDING = re.compile(
    r"T\d\d:\d\d:\d\d(?:\.\d{1,9})?Z|(?:\d\d:\d\d:\d\d|(?<![\w.-])[12]\d{9}(?=\.\d))(?:[.,]\d{1,9})?(?:[+-]\d{4})?",
    re.ASCII,
)
_LEAD = 48  # how far into a line its own stamp may start; later ones belong to the message
_DISORDER = 300  # seconds by which a line may be older than the one before it
_SAYS_WHEN = ("AT ", "datetime: ")
_LONGEST = len("2026-03-02T14:07:11.123456789 +01:00 ")
_LAST_SECONDS = re.compile(r"(?:\d(?:\.\d{1,9}+)?+,)*+", re.ASCII)
decode_numbers = msgspec.json.Decoder(list[float]).decode  # several times as quick as float()


class Stamp(msgspec.Struct, gc=False):
    time: float
    zoned: bool
    start: int
    end: int
    fraction: tuple[int, int]  # its span, or (-1, -1)
    repeats: bool = False  # its text also stands for another time, so it must not be cached

    def moved(self, by: int) -> "Stamp":
        """For a stamp that was found in a part of the line."""
        fraction = (self.fraction[0] + by, self.fraction[1] + by) if self.fraction[0] >= 0 else self.fraction
        return Stamp(self.time, self.zoned, self.start + by, self.end + by, fraction, self.repeats)


class Layout(msgspec.Struct, gc=False):
    """Where the parts of a full stamp stand in all lines of one shape."""

    minute: slice  # all before the seconds
    seconds: slice  # with their fraction
    zone: slice
    zoned: bool


class Calendar(msgspec.Struct):
    """What a stamp may leave out."""

    zone: tzinfo | None  # None is the local one
    reference: float  # a stamp without a year takes the one that puts it just before this time
    # The parsers' cache, by the text before the last digit of a stamp's seconds: the time if that digit were 0,
    # the fraction's width and scale, and the text after it.
    seconds: dict[str, tuple[float, int, float, str]] = {}


class Stamps:
    """Reads one source's stamps. A full one lends its year to those that follow."""

    def __init__(self, calendar: Calendar) -> None:
        self._calendar = calendar
        self.latest: float | None = None  # of the latest stamp that had a year
        self._latest_local: float | None = None
        self._minute = "", "", 0.0  # the latest full stamp's text up to its minute, its zone, and that time
        self._yearless_minute: tuple[str, float | None, float] = "", None, 0.0  # likewise, with ``latest``

    def find(self, text: str) -> Stamp | None:
        text = text[:256]
        try:
            if not TIME_OF_DAY.search(text):
                return self._epoch(text)
            return self._full(text) or self._epoch(text) or self._yearless(text)
        except (ValueError, OverflowError, OSError):
            return None

    def time_in(self, line: str, layout: Layout) -> float | None:
        """Reads a full stamp whose place is known. Returns None unless it is in the same minute as the last."""
        minute, zone, start = self._minute
        if line[layout.minute] != minute or line[layout.zone] != zone:
            return None
        if (seconds := float(line[layout.seconds].replace(",", "."))) >= 60.0:
            return None
        self.latest = self._latest_local = start + seconds // 1.0
        return start + seconds

    def _full(self, text: str) -> Stamp | None:
        match = _FULL.search(text, 0, _LEAD + _LONGEST)
        if not match or (start := match.start()) > _LEAD:
            match = _FULL.search(text) if any(map(text.__contains__, _SAYS_WHEN)) else None
            if not match or not text.endswith(_SAYS_WHEN, 0, start := match.start()):
                return None
        end, zone_text = match.end("clock"), match["zone"] or ""
        minute, second, repeats = text[start : end - 2], int(text[end - 2 : end]), False
        if minute == self._minute[0] and zone_text == self._minute[1] and second < 60:
            time = self._latest_local = self._minute[2] + second
        else:
            zone = _zone(zone_text) if zone_text else self._calendar.zone
            stamp = self._stamp(_moment(int(match["year"]), int(match["month"]), match, zone), match)
            time, repeats = stamp.time, stamp.repeats
            self._minute = "" if repeats else minute, zone_text, time - second
        self.latest = time
        fraction = match.span("fraction")
        return Stamp(time + _fraction(match), bool(zone_text), start, match.end(), fraction, repeats)

    def _stamp(self, moment: datetime, match: re.Match[str]) -> Stamp:
        """Places a moment in time, on the right side of the end of daylight saving."""
        first, second = moment.timestamp(), moment.replace(fold=1).timestamp()
        latest, repeats = self._latest_local, second > first
        time = second if repeats and (latest is None or first < latest - _DISORDER) else first
        self._latest_local = time
        return Stamp(time, False, *match.span(), (-1, -1), repeats)

    def _epoch(self, text: str) -> Stamp | None:
        if not (match := _EPOCH.search(text, 0, _LEAD)) or not ("[" in match[0] or match["fraction"]):
            return None
        self.latest = seconds = float(match[1])
        return Stamp(seconds + _fraction(match), True, *match.span(), match.span("fraction"))

    def _yearless(self, text: str) -> Stamp | None:
        zone = self._calendar.zone
        if match := _SYSLOG.match(text):
            month = _MONTHS.index(match["month"]) // 4 + 1
            if match["year"]:
                return self._stamp(_moment(int(match["year"]), month, match, zone), match)
        elif match := _AFTER_LEVEL.search(text, 0, _LEAD):
            month = int(match["month"])
        else:
            return None
        minute, second = text[match.start("month") : match.end("clock") - 2], int(match["clock"][-2:])
        if (minute, self.latest) == self._yearless_minute[:2] and second < 60:
            time = self._latest_local = self._yearless_minute[2] + second
            return Stamp(time, False, *match.span(), (-1, -1))
        # A job can run on for months after its last full stamp.
        limit = self.latest + 300 * 86400 if self.latest else self._calendar.reference + 2 * 86400
        last_year = datetime.fromtimestamp(limit, UTC).year
        for year in range(last_year, last_year - 5, -1):
            try:
                if (moment := _moment(year, month, match, zone)).timestamp() <= limit:
                    stamp = self._stamp(moment, match)
                    self._yearless_minute = "" if stamp.repeats else minute, self.latest, stamp.time - second
                    return stamp
            except ValueError:
                continue  # 29 February
        return None


def may_hold_stamp(text: str) -> bool:
    """Says whether ``Stamps.find`` may find something in a text with these digits or others. They must all be 1."""
    return any(pattern.search(text, 0, 256) for pattern in (_FULL, _EPOCH, _AFTER_LEVEL)) or bool(
        _SYSLOG.match(text)
    )


def layout_in(line: str, start: int) -> Layout | None:
    """Finds the full stamp that ``Stamps.find`` would read in the text from ``start`` on."""
    if not (match := _FULL.search(line[start:], 0, _LEAD + _LONGEST)) or match.start() > _LEAD:
        return None
    end = start + match.end("clock")
    seconds = slice(end - 2, start + match.end("fraction") if match["fraction"] else end)
    zone = slice(start + match.start("zone"), start + match.end("zone")) if match["zone"] else slice(0)
    return Layout(slice(start + match.start(), end - 2), seconds, zone, bool(match["zone"]))


def overhang(before: str, name: str) -> int:
    """How much of a name belongs to a stamp: NCCL puts no separator between the two."""
    before = before[-32:]
    for match in _ENDING.finditer(before + name):
        if match.start() <= len(before) < match.end():
            return match.end() - len(before)
    return 0


def last_seconds(texts: list[str]) -> list[float] | None:
    """Reads the ends of many stamps, such as ``7.123456``, at once. Returns None if any is something else."""
    joined = ",".join(texts)
    if not _LAST_SECONDS.fullmatch(joined + ","):
        return None
    numbers = decode_numbers(f"[{joined}]")
    return numbers if len(numbers) == len(texts) else None


def first_full_stamp(text: str, zone: tzinfo | None) -> float | None:
    """The first time in the text that has a year, to date other files that have none."""
    try:
        if TIME_OF_DAY.search(text) and (match := _FULL.search(text)):
            return _moment(int(match["year"]), int(match["month"]), match, zone).timestamp()
    except (ValueError, OverflowError, OSError):
        return None
    match = re.search(r'(?:^\[|"dump_timestamp_us":|"time_ms": )([12]\d{9})', text, re.ASCII | re.MULTILINE)
    return float(match[1]) if match else None


def _zone(text: str) -> tzinfo:
    digits = text.strip().replace(":", "")
    if digits in ("Z", "UTC"):
        return UTC
    offset = timedelta(hours=int(digits[1:3]), minutes=int(digits[3:]))
    return timezone(-offset if digits[0] == "-" else offset)


def _moment(year: int, month: int, match: re.Match[str], zone: tzinfo | None) -> datetime:
    if not 1990 <= year <= 2200:
        raise ValueError("not a plausible year")
    hour, minute, second = map(int, match["clock"].split(":"))
    return datetime(year, month, int(match["day"]), hour, minute, second, tzinfo=zone)


def _fraction(match: re.Match[str]) -> float:
    return float("." + match["fraction"]) if match["fraction"] else 0.0
