"""The fleet's series over a past range, in the few curves that a postmortem draws.

Prometheus does the summing and picks the worst ports, so an answer's size does not grow with the fleet.
"""

import math
from typing import NamedTuple

from fabricwatch.config import Config
from fabricwatch.fleet import timing
from fabricwatch.fleet.client import Prometheus, any_of

POINTS = 120
MAX_LINES = 16  # at any one moment
SHORTEST_STEP = 5  # seconds
LEAST_SAMPLES = 3  # in the window of a rate, since one can be missed
_PORT = "host, device, port, switch_port, queue"


class Curve(NamedTuple):
    labels: dict[str, str]
    points: list[tuple[float, float]]


class Curves:
    """Every method asks the server, and raises FabricwatchError unless the answer is whole."""

    def __init__(self, server: Prometheus, config: Config, start: float, end: float) -> None:
        self._server, self._config, self.start, self.end = server, config, start, end
        self.step = math.ceil(max(SHORTEST_STEP, (end - start) / POINTS))
        scrape = max(timing.scrape_interval(server, time) for time in ((start + end) / 2, end))
        self._since_last = f"[{max(self.step, 1.5 * scrape):.0f}s]"
        self._window = max(self.step, LEAST_SAMPLES * scrape or config.prometheus.window)

    def _over(self, query: str) -> list[Curve]:
        found = (
            Curve(
                line.labels, [(time, float(text)) for time, text in line.points if math.isfinite(float(text))]
            )
            for line in self._server.over(query, self.start, self.end, self.step)
        )
        return [curve for curve in found if curve.points]

    def _peak(self, family: str, *matchers: str) -> str:
        """Returns a gauge's highest value since the previous point, so that no short peak is lost."""
        return f"max_over_time(fabricwatch_{family}{{{','.join(matchers)}}}{self._since_last})"

    def _rate(self, family: str, *matchers: str, least: float = 0) -> str:
        return f"rate(fabricwatch_{family}{{{','.join(matchers)}}}[{max(self._window, least):.0f}s])"

    def hosts(self) -> list[str]:
        """Returns the host of every sidecar that was there at some time."""
        query = f"last_over_time(fabricwatch_build_info[{self.end - self.start + self.step:.0f}s])"
        return [host for row in self._server.instant(query, self.end) if (host := row.get("host"))]

    def alerts(self) -> list[Curve]:
        """Returns how many of the sidecars' alerts fired, by ``name`` and ``severity``."""
        return self._over(f"sum by (name, severity) ({self._peak('alerts_firing')}) > 0")

    def of_job(self, job_id: str, family: str) -> Curve | None:
        """Returns the highest value of one of a job's gauges, over its nodes."""
        return next(iter(self._over(f"max({self._peak(family, any_of('job_id', [job_id]))})")), None)

    def lateness(self, job_id: str) -> list[Curve]:
        """Returns by ``host`` the share of time for which its latest rank made its replicas wait."""
        # Nodes are scraped at different moments of a step, which over a short window looks like lateness.
        window = self._config.prometheus.window
        share = self._rate("rank_communication_seconds_total", any_of("job_id", [job_id]), least=window)
        usual = f"quantile by (comm) (0.5, {share})"
        late = f"{usual} - on (comm) group_right () min by (comm, host) ({share})"
        return self._over(f"topk({MAX_LINES}, clamp_min(max by (host) ({late}), 0))")

    def pauses(self) -> list[Curve]:
        """Returns pause frames a second, by port and ``direction``."""
        return self._over(
            f"topk({MAX_LINES}, sum by ({_PORT}, direction) ({self._rate('pause_frames_total')}) > 0)"
        )

    def marks(self) -> list[Curve]:
        """Returns the share of packets with an ECN mark, by port, where it is above the alert's limit."""
        marked, seen = (
            f"sum by ({_PORT}) ({self._rate(f'ecn_{kind}_packets_total')})" for kind in ("marked", "observed")
        )
        return self._over(f"topk({MAX_LINES}, {marked} / ({seen} > 0) > {self._config.ecn.ratio})")

    def queues(self) -> list[Curve]:
        """Returns the peaks of the deepest switch queues, in bytes."""
        return self._over(
            f"topk({MAX_LINES}, max by ({_PORT}) ({self._peak('switch_queue_peak_bytes')}) > 0)"
        )
