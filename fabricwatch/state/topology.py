"""Which NIC is plugged into which switch port, and what the GPUs report."""

from typing import NamedTuple, TypeVar

from msgspec import Struct, structs

from fabricwatch.events import Gpu, Link, Neighbour

MAX_ENTRIES = 200_000
SAME_THROTTLING = 120  # seconds between two samples of one spell

Fact = TypeVar("Fact", Gpu, Link, Neighbour)


class Nic(NamedTuple):
    host: str
    device: str | None


def _merge(store: dict[str, Fact], key: str, event: Fact) -> bool:
    """Updates the fields that an event gives, and keeps the rest. Returns false if there is no room."""
    if known := store.get(key):
        store[key] = structs.replace(
            known, **{k: v for k, v in structs.asdict(event).items() if v is not None}
        )
    elif len(store) < MAX_ENTRIES:
        store[key] = event
    return key in store


class Throttling(Struct):
    """The latest spell in which a GPU was throttled."""

    sample: Gpu
    since: float  # 0 if it already was when first seen
    until: float


class Topology(Struct):
    nics: dict[str, dict[str, Link]] = {}  # by host, then device
    neighbours: dict[str, Neighbour] = {}  # by switch port
    gpus: dict[str, dict[str, Gpu]] = {}  # by host, then index
    dropped: int = 0
    gpus_since: dict[str, float] = {}  # when each source first told of each GPU
    throttling: dict[str, Throttling] = {}  # by GPU, with its power cap apart from the other reasons

    def note_throttling(self, sample: Gpu, before: Gpu | None, time: float) -> None:
        if not sample.throttled:
            return
        key = f"{sample.host}|{sample.index}|{sample.throttled == ['power_cap']}"
        if (spell := self.throttling.get(key)) and time - spell.until < SAME_THROTTLING:
            spell.until = time
        elif spell or len(self.throttling) < MAX_ENTRIES:
            is_new = before is not None and before.throttled not in (None, sample.throttled)
            self.throttling[key] = Throttling(sample, time if is_new else 0.0, time)

    def add(self, event: Gpu | Link | Neighbour) -> None:
        if isinstance(event, Neighbour):
            key = f"{event.switch}:{event.port}"
            known = self.neighbours.get(key)
            if known and known.remote_host and event.remote_host not in (None, known.remote_host):
                del self.neighbours[key]  # recabled
            self.dropped += not _merge(self.neighbours, key, event)
        elif event.host and len(self.nics) + len(self.gpus) >= MAX_ENTRIES:
            self.dropped += 1
        elif event.host and isinstance(event, Gpu):
            self.dropped += not _merge(self.gpus.setdefault(event.host, {}), str(event.index), event)
        elif event.host and isinstance(event, Link) and event.device:
            self.dropped += not _merge(self.nics.setdefault(event.host, {}), event.device, event)

    def device(self, host: str, name: str | None) -> str | None:
        """Returns the RDMA device behind a netdev or a MAC address, where that is known."""
        wanted = (name or "").lower().replace(".", "").replace(":", "").replace("-", "").removeprefix("0x")
        for device, link in self.nics.get(host, {}).items():
            if name in (device, link.netdev) or (
                wanted and wanted == (link.address or "").lower().replace(":", "")
            ):
                return device
        return None

    def nic_at(self, switch_port: str) -> Nic | None:
        neighbour = self.neighbours.get(switch_port)
        if not neighbour or not neighbour.remote_host:
            return None
        return Nic(neighbour.remote_host, self.device(neighbour.remote_host, neighbour.remote_port))

    def switch_port_of(self, host: str, device: str | None) -> str | None:
        for key, neighbour in self.neighbours.items():
            name = neighbour.remote_port
            if device and neighbour.remote_host == host and device in (name, self.device(host, name)):
                return key
        return None
