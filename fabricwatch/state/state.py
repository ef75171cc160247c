"""Everything that the engine remembers. A sidecar stores it as it is, so a field is never renamed or removed."""

from msgspec import Struct, field

from fabricwatch.events import Loss
from fabricwatch.state.alerts import Alerts
from fabricwatch.state.job import Job, Recorded
from fabricwatch.state.ports import Ports
from fabricwatch.state.topology import Topology
from fabricwatch.structs import often_set
from fabricwatch.verdict import Incident


@often_set
class State(Struct):
    now: float = 0.0  # 0 until something has a time
    order: int = 0  # counts the lines that were recorded
    jobs: dict[int, Job] = {}
    ports: Ports = field(default_factory=Ports)
    host_faults: dict[
        str, Recorded
    ] = {}  # the kernel's: they belong to a host, and to whichever job is on it
    unusable: list[Loss] = []
    seen: dict[str, int] = {}  # events by kind
    topology: Topology = field(default_factory=Topology)
    storm: Incident | None = None
    storm_seen: float = 0.0
    past_storms: list[Incident] = []
    alerts: Alerts = field(default_factory=Alerts)
    timings_dropped: int = 0  # past the limits on series and on flagged collectives

    @property
    def dropped(self) -> int:
        return self.timings_dropped + self.ports.dropped + self.topology.dropped

    def shift(self, delta: float) -> None:
        """Follows a jump of the clock."""
        self.now += delta
        self.storm_seen += delta
        self.alerts.shift(delta)
        self.ports.shift(delta)
        for job in self.jobs.values():
            job.shift(delta)
