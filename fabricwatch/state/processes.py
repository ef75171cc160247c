"""What is known about one process of a job, and the devices that it sends through."""

from collections.abc import Sequence

from msgspec import Struct

from fabricwatch.events import Channel, Communicator, Liveness, Probe, ProcessState, Setup
from fabricwatch.state.wires import Wires
from fabricwatch.structs import often_set


@often_set
class Process(Struct):
    host: str | None
    pid: int | None
    source: str
    rank: int | None = None
    world: int = 0  # the size of the communicator that gave the rank
    rank_is_stated: bool = False
    several_ranks: bool = False
    first: Communicator | None = None
    facts: dict[str, Setup] = {}
    channels: dict[str, Channel] = {}  # one for each kind of network leg
    comms: dict[str, tuple[str, int]] = {}  # group and rank in it, by address
    liveness: Liveness | None = None
    log: str | None = None  # the source of its start-up lines
    recent: list[int] = []  # its latest calls, as ``call_order`` numbers them
    members_numbered: int = 0
    copies: dict[str, int] = {}  # where several sources hold its calls: how many each has given
    probe: Probe | None = None  # the latest
    wires: Wires | None = None
    wrote_at: float = 0.0  # when it was last seen to stop writing fast

    @property
    def is_alive(self) -> bool:
        """Whether it was seen to live: by its pid, or else by the lock on its probe's file."""
        if self.liveness:
            return self.liveness.alive
        return self.probe is not None and self.probe.condition not in (None, "gone")

    @property
    def state(self) -> ProcessState | None:
        if self.liveness:
            return self.liveness.state
        return "stopped" if self.probe and self.probe.condition == "stopped" else None

    @property
    def rdma_channel(self) -> Channel | None:
        """One of its channels over RDMA: with GPUDirect, if any has it."""
        # A plugin such as FastSocket is TCP too.
        legs = [channel for channel in self.channels.values() if not channel.transport.endswith("Socket")]
        return max(legs, key=lambda channel: bool(channel.gpudirect), default=None)


def devices_of(on_host: Sequence[Process], pid: int | None = None, exact: bool = False) -> list[str]:
    """Returns the RDMA devices that a process, or else its host, sends through. ``exact`` allows no fallback."""
    listed = next((p.facts["rdma_devices"].value for p in on_host if "rdma_devices" in p.facts), "")
    names = [entry.partition("/")[0] for entry in listed.split()]
    own = [process for process in on_host if pid in (None, process.pid)]
    for pool in (own,) if exact else (own, on_host):
        indexes = {channel.device_index or 0 for process in pool for channel in process.channels.values()}
        if indexes and max(indexes) < len(names):
            return sorted({names[index] for index in indexes})
    return [] if exact and len(names) > 1 else names
