"""How a sweep's processes were connected, as far as NCCL's start-up lines say."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from fabricwatch import events as e
from fabricwatch.diagnosis.settings import SOCKETS

Process = tuple[str | None, int | None]  # host and pid
_TCP_PROVIDERS = ("tcp", "sockets")  # of Libfabric, which NCCL names alike whatever it runs on


@dataclass
class Transport:
    networks: set[str] = field(default_factory=set)  # NCCL's names, such as IB, Socket or AWS Libfabric
    details: set[str] = field(default_factory=set)  # link layers and Libfabric providers
    algorithms: set[str] = field(default_factory=set)  # values of NCCL_ALGO
    gpudirect: dict[str | None, bool] = field(default_factory=dict)  # by host: whether any channel has it

    @property
    def is_tcp(self) -> bool:
        return SOCKETS in self.networks or any(name.startswith(_TCP_PROVIDERS) for name in self.details)

    def __str__(self) -> str:
        details = f" ({', '.join(names)})" if (names := sorted(self.details - self.networks)) else ""
        return " and ".join(sorted(self.networks)) + details

    def note_gpudirect(self, host: str | None, is_used: bool) -> None:
        self.gpudirect[host] = self.gpudirect.get(host, False) or is_used


class Transports:
    """Keeps each process's facts by file, since containers use the same pids again and again."""

    def __init__(self) -> None:
        self._known: dict[Process, dict[str, Transport]] = {}

    def add(self, event: e.Setup | e.Channel) -> None:
        own = self._known.setdefault((event.host, event.pid), {}).setdefault(event.source, Transport())
        if isinstance(event, e.Channel):
            if event.gpudirect is not None:
                own.networks.add(event.transport.removeprefix("NET/"))
                own.note_gpudirect(event.host, event.gpudirect)
        elif event.name == "network":
            own.networks.add(event.value)
        elif event.name == "provider":
            own.details.add(event.value)
        elif event.name == "rdma_devices":
            own.details |= {device.rpartition("/")[2] for device in event.value.split()}
        elif event.name == "NCCL_ALGO":
            own.algorithms.add(event.value.lower())
        elif event.name == "ring_gpudirect":
            own.note_gpudirect(event.host, event.value == "1")

    def of(self, source: str, processes: Iterable[Process]) -> Transport:
        """Joins the facts of these processes: from that file, or else from files of NCCL's own."""
        whole = Transport()
        for process in processes:
            by_source = self._known.get(process, {})
            for part in [by_source[source]] if source in by_source else by_source.values():
                whole.networks |= part.networks
                whole.details |= part.details
                whole.algorithms |= part.algorithms
                for host, is_used in part.gpudirect.items():
                    whole.note_gpudirect(host, is_used)
        return whole
