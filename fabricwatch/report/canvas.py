"""What all pictures share: the style, the time axis, heat maps, and becoming part of a page."""

import base64
import contextlib
import io
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta, tzinfo
from itertools import pairwise
from typing import Any, NamedTuple

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from fabricwatch.errors import plain
from fabricwatch.report.bins import Row

INK, GREY, BLUE, RED, AMBER, GREEN, PURPLE = (
    "#1f2933", "#9aa5b1", "#2563a8", "#c0262d", "#d98a00", "#2f855a", "#7c4dab",
)  # fmt: skip
PALETTE = (BLUE, AMBER, GREEN, PURPLE, "#0e9aa7", "#8c564b")
WIDTH = 11  # inches
MAX_LABEL = 34

_HEAT = LinearSegmentedColormap.from_list("heat", ["#e9eff6", "#fbd88a", "#ee7b30", "#b3151d", "#4a0a2a"])
_TICKS = (
    0.001,
    0.005,
    0.02,
    0.1,
    0.5,
    1,
    2,
    5,
    10,
    15,
    30,
    60,
    120,
    300,
    600,
    900,
    1800,
    3600,
    7200,
    21600,
    43200,
)
_STYLE = {
    "font.size": 9, "text.color": INK, "axes.labelcolor": INK, "xtick.color": INK, "ytick.color": INK,
    "axes.edgecolor": GREY, "axes.spines.top": False, "axes.spines.right": False,
    "axes.titlesize": 9.5, "axes.titlelocation": "left", "axes.axisbelow": True, "grid.color": "#e4e7eb",
    "legend.frameon": False, "legend.fontsize": 8.5, "svg.fonttype": "none", "svg.hashsalt": "fabricwatch",
    "text.parse_math": False,  # a dollar sign in a log is no formula
}  # fmt: skip


class Picture(NamedTuple):
    uri: str
    caption: str


@contextlib.contextmanager
def style() -> Iterator[None]:
    """Whatever the user's matplotlibrc says."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text
        yield


def figure(height: float) -> Figure:
    return Figure(figsize=(WIDTH, height), layout="constrained")


def picture(drawn: Figure, caption: str) -> Picture:
    data = io.BytesIO()
    drawn.savefig(data, format="svg", dpi=144, metadata={"Date": None, "Creator": None})
    return Picture("data:image/svg+xml;base64," + base64.b64encode(data.getvalue()).decode(), caption)


def ticks(show: Callable[[float], str]) -> FuncFormatter:
    return FuncFormatter(lambda value, _: show(value))


@dataclass
class Canvas:
    zone: tzinfo | None
    hide: Callable[[str], str]

    def label(self, text: str, limit: int = MAX_LABEL) -> str:
        """Hidden before it is cut, or half a name would show."""
        text = plain(self.hide(text))
        return text if len(text) <= limit else text[: limit // 3] + "…" + text[limit // 3 - limit + 1 :]

    def when(self, time: float | None, layout: str = "%Y-%m-%d %H:%M:%S") -> str:
        try:
            return (
                datetime.fromtimestamp(time, self.zone).astimezone(self.zone).strftime(layout) if time else ""
            )
        except (ValueError, OverflowError, OSError):
            return ""

    def time_axis(self, axes: Axes, start: float, end: float) -> None:
        end = max(end, start + 0.01)
        step = next(
            (s for s in _TICKS if (end - start) / s <= (9 if s >= 1 else 6)),
            86400 * math.ceil((end - start) / 6 / 86400),
        )
        layout = "%b %d %H:%M" if step > 7200 else "%H:%M" if step >= 60 else "%H:%M:%S"
        layout = "%Y-%m-%d" if step >= 86400 else layout
        offset = timedelta()
        with contextlib.suppress(ValueError, OverflowError, OSError):
            offset = datetime.fromtimestamp(start, self.zone).astimezone(self.zone).utcoffset() or offset
        shift = offset.total_seconds()
        numbers = range(math.ceil((start + shift) / step), math.floor((end + shift) / step) + 1)
        times = [number * step - shift for number in numbers]
        labels = [
            self.when(t, layout) if step >= 1 else self.when(t + 1e-4, layout + ".%f")[:-3] for t in times
        ]
        axes.set_xticks(times, labels)
        axes.set_xlim(start, end)
        axes.set_xlabel(self.when(start, "%Y-%m-%d, %Z"), color="#616e7c")

    def heat(self, axes: Axes, rows: Sequence[Sequence[Row]], width: float, least: float = 0) -> Any:
        """Each line shows the highest mean of its rows. ``least`` keeps mere noise from filling the scale."""
        used = sorted({index for line in rows for row in line for index in row})
        gaps = sorted(b - a for a, b in pairwise(used))
        # A cell lasts until the next, unless the silence is longer than those that keep coming back.
        usual = 2 * gaps[int(0.9 * (len(gaps) - 1))] if gaps else 1
        edges = [used[0]]
        for index, following in zip(used, [*used[1:], math.inf], strict=True):
            edges += [int(following)] if following - index <= usual else [index + max(1, usual // 2)]
            edges += [int(following)] if edges[-1] < following < math.inf else []
        values = [
            [max((row[at].mean for row in line if at in row), default=math.nan) for at in edges[:-1]]
            for line in rows
        ]
        for line_values in values:
            _bridge(line_values, edges, usual)
        top = max(least, max(value for line_values in values for value in line_values if value == value))
        times, lines = [edge * width for edge in edges], [number - 0.5 for number in range(len(rows) + 1)]
        mesh = axes.pcolormesh(times, lines, values, cmap=_HEAT, vmin=0, vmax=top or 1, rasterized=True)
        axes.set_ylim(len(rows) - 0.5, -0.5)
        self.time_axis(axes, times[0], times[-1])
        return mesh


def _bridge(values: list[float], edges: list[int], usual: int) -> None:
    """Rows are sampled at different moments, which would leave a chequerboard."""
    last = None
    for at, value in enumerate(values):
        if value == value:
            last = at
        elif last is not None and edges[at + 1] - edges[last] <= 2 * usual:
            values[at] = values[last]
