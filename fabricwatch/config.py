"""Settings: the one source of thresholds for the engine and for the Prometheus rules.

Flags win over ``FABRICWATCH_*`` variables, which win over the file. Durations are seconds.
"""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, tzinfo
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from msgspec import Struct, field

from fabricwatch.checking import Check, Mistake, checked, from_environment
from fabricwatch.errors import FabricwatchError, reason
from fabricwatch.resources import read_toml
from fabricwatch.text import decode


def _no_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def split_address(address: str) -> tuple[str, int]:
    """``HOST:PORT`` or ``[V6]:PORT``. An empty host means every interface."""
    host, colon, port = address.rpartition(":")
    if not colon or not (port.isascii() and port.isdigit()) or int(port) > 65535:
        raise ValueError("should be HOST:PORT")
    return host.strip("[]"), int(port)


def _address(address: str) -> str:
    split_address(address)
    return address


def _url(url: str) -> str:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:  # its message can quote part of a password
        valid = False
    if not valid:
        raise ValueError("should be an http:// or https:// URL")
    return url


def _zone(name: str) -> tzinfo | None:
    try:
        return (
            {"local": None, "utc": UTC}[name.lower()] if name.lower() in ("local", "utc") else ZoneInfo(name)
        )
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError(f"unknown time zone {name!r}; use local, UTC or a name like Europe/Paris") from None


def _zone_name(name: str) -> str:
    _zone(name)
    return name


def _pattern(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"not a regular expression: {error}") from None
    return pattern


Number = Annotated[float, Check(before=_no_boolean, allow_inf_nan=False)]
Whole = Annotated[int, Check(before=_no_boolean, gt=0, lt=2**63)]
Seconds = Annotated[Number, Check(ge=0, le=86400)]
Period = Annotated[Number, Check(gt=0, le=86400)]
Share = Annotated[Number, Check(gt=0, lt=1)]
Multiple = Annotated[Number, Check(gt=1, le=1000)]
Steps = Annotated[Whole, Check(ge=3, le=1000)]
Url = Annotated[str, Check(after=_url)]


class Section(Struct, frozen=True):
    """A table of settings. Making one checks nothing: ``load_config`` does."""


class PauseConfig(Section, frozen=True):
    """Pause frames and storms."""

    storm_share: Share = 0.5  # The share of the time that a port must be paused for PfcStorm.
    storm_after: Period = 10  # How long a NIC must send that much pause to be named as a storm's origin.
    # How long an alert goes on after its condition ends, so that repeated bursts are one alert.
    keep_firing_for: Seconds = 30


class EcnConfig(Section, frozen=True):
    """ECN marks."""

    ratio: Share = 0.001  # The share of packets that must be marked for EcnMarkingHigh.
    min_packets: Whole = 10_000  # The fewest packets over which that share is taken.
    keep_firing_for: Seconds = 30  # How long the alert goes on after its condition ends.


class LinkConfig(Section, frozen=True):
    """The health of links."""

    flaps: Annotated[Whole, Check(ge=2, le=16)] = 2  # How often a port must go down for LinkFlapping.
    flap_window: Period = 600  # The time within which it must do so.
    retransmit_ratio: Share = 0.0001  # The share of packets sent again for RdmaRetransmissions.
    wait_multiple: Multiple = 10  # The multiple of the usual transmit wait for TransmitWaitHigh.
    keep_firing_for: Seconds = 60  # How long an alert goes on after its condition ends.


class StallConfig(Section, frozen=True):
    """When a job's silence is a stall."""

    floor: Period = 5  # The shortest silence that is a stall.
    gap_multiple: Multiple = 3  # The limit, as a multiple of the job's normal gap or step time.
    startup_steps: Steps = 10  # The steps that count as start-up.
    allowance: Period = 600  # The silence that is allowed in start-up, a checkpoint or an evaluation.
    critical_after: Period = 60  # The silence after which a job that is still there pages.


class LatencyConfig(Section, frozen=True):
    """When a job is slow."""

    node_departure: Share = 0.15  # How far a rank's time must be below its peers' for NodeLatencyVariance.
    # Lateness that costs this share of the step always counts. Less must be ``node_departure`` of the
    # communication time.
    min_wait_share: Share = 0.02
    incident_share: Share = 0.05  # The share of the step that a slowdown must cost to be an incident.
    critical_share: Share = 0.25  # The share of the step that slowdowns must cost to page.
    critical_after: Period = 60  # How long they must cost that much before they page.
    # Transfer time as a multiple of its baseline, for CollectiveLatencyHigh.
    baseline_multiple: Multiple = 1.5
    tail_rise: Share = 0.15  # The rise of the p99.9 for TailLatencyShift.
    baseline_steps: Steps = 12  # The steps from which a baseline is learned.
    persist_steps: Steps = 10  # The steps over which a departure must hold.
    spike_share: Share = 0.1  # The share of the time that recurring slow steps must cost.


class BufferConfig(Section, frozen=True):
    """Switch queues."""

    share: Share = 0.8  # The share of a queue's capacity for SwitchBufferHigh.
    bytes: Whole = 4 << 20  # The limit where no capacity is known.
    capacity_bytes: Whole | None = None  # The capacity of queues that report none.
    for_: Seconds = field(default=10, name="for")  # How long a queue must stay above its limit.
    keep_firing_for: Seconds = 30  # How long the alert goes on after its condition ends.


class BaselineConfig(Section, frozen=True):
    """The archive of healthy times."""

    archive: Path | None = None  # An archive to judge transfer times against, in place of learning them.
    # The rise in time at which ``baseline compare``, or the ``alike`` check of ``accept``, fails.
    tolerance: Annotated[Number, Check(gt=0, le=10)] = 0.15


class AcceptanceConfig(Section, frozen=True):
    """The specification that sweeps are judged against. What is left out is not asked for."""

    nics: Whole | None = None  # The NICs that a sweep uses on each node.
    line_rate: Annotated[Number, Check(gt=0, le=100_000)] | None = None  # The speed of one NIC, in Gb/s.
    # The least bus bandwidth at a sweep's largest size, in GB/s.
    min_bus_bandwidth: Annotated[Number, Check(gt=0, le=100_000)] | None = None
    pass_share: Share = 0.9  # The share of a node's line rate below which a sweep gets a warning.
    fail_share: Share = 0.8  # The share below which it fails.
    collectives: tuple[str, ...] = ()  # Judge only the bandwidth of these, such as all_reduce.
    ring: bool = False  # The sweeps ran with NCCL_ALGO=Ring.
    nodes: Whole | None = None  # The nodes that each sweep must span.
    gpus_per_node: Whole | None = None  # The ranks that each node must have.
    hosts: str | None = None  # The nodes that must be tested, such as ``gpu[01-32]``.
    transport: str | None = None  # The network that the log must show, such as IB, RoCE, efa or TCP.
    gpudirect: bool | None = None  # True needs the log to show GPUDirect RDMA, and false allows it off.


class PrometheusConfig(Section, frozen=True):
    """What only the generated rules need."""

    # A regular expression (RE2) for the name of the sidecars' scrape job.
    job: Annotated[str, Check(after=_pattern)] = ".*fabricwatch.*"
    # The length of every range. It should hold four scrapes, one evaluation and about ten training steps.
    window: Annotated[Whole, Check(le=86400)] = 60
    down_for: Seconds = 120  # The wait before FabricwatchDown and FabricwatchStuck fire.
    blind_for: Seconds = 600  # The wait before FabricwatchBlind fires.


class Secret(Section, frozen=True):
    """Where a password or a token is. It is kept out of the settings, so that they can be shown and shared."""

    file: Path | None = None  # The file that holds it.
    env: str | None = None  # The variable that holds it. Give one of the two.

    def read(self) -> str:
        if self.file:
            try:
                return decode(self.file.read_bytes()).replace("\r\n", "\n").strip("\r\n")
            except OSError as error:
                raise FabricwatchError(f"cannot read {self.file}: {reason(error)}") from None
        if not self.env or self.env not in os.environ:
            raise FabricwatchError(f"the variable {self.env} is not set")
        return os.environ[self.env]


def _has_one_place(value: object) -> object:
    if not isinstance(value, Mapping) or len(value) != 1:
        raise ValueError('should be { file = "PATH" } or { env = "NAME" }')
    return value


Kept = Annotated[Secret, Check(before=_has_one_place)]


class Tls(Section, frozen=True):
    """Certificates, in PEM. Verification cannot be turned off."""

    # The authority that a client checks its server against, in place of the public ones. For a self-signed
    # server, give its own certificate. A server that has this setting demands a client certificate.
    ca_file: Path | None = None
    cert_file: Path | None = None  # This side's certificate. A server that has one speaks TLS.
    key_file: Path | None = None  # Its unencrypted key.
    server_name: str | None = None  # The name in the server's certificate, if it is not the address's host.


class Switch(Section, frozen=True):
    """One switch to read from."""

    channel: Literal["gnmi", "snmp", "sonic"]  # How it is read.
    address: str  # ``HOST:PORT`` or ``[V6]:PORT``. For sonic it can be the absolute path of a Unix socket.
    # Its name in alerts and verdicts. By default the address's host, or this host for a socket.
    name: str | None = None
    # The time between samples. Over gNMI, Cumulus and SONiC accept no less than 1.
    interval: Annotated[Period, Check(ge=0.1)] = 10
    deadline: Period = 10  # For gnmi, how late a sample may be. Otherwise, how long a whole poll may take.
    # For gnmi, which paths are asked for.
    platform: Literal["openconfig", "arista", "cumulus", "sonic"] = "openconfig"
    tls: Tls = Tls()  # For gnmi. The files are read again for each connection.
    plaintext: bool = False  # Use gnmi without TLS. The password then travels in the clear.
    # For snmp this selects v3, where the passwords given decide the security level.
    username: str | None = None
    # For SNMP v3, the one for authentication. Redis takes it without a username too.
    password: Kept | None = None
    # Selects SNMP v2c. A wrong one looks like a dead agent, since agents do not answer it.
    community: Kept | None = None
    privacy_password: Kept | None = None  # For encryption in SNMP v3.
    auth_protocol: Literal["sha", "sha256", "sha512", "md5"] = "sha"  # For SNMP v3.
    # For SNMP v3. aes256 is Net-SNMP's variant, not Cisco's.
    privacy_protocol: Literal["aes", "aes256"] = "aes"


class Otlp(Section, frozen=True):
    """The receiver for switches that push OpenTelemetry metrics over gRPC."""

    listen: Annotated[str, Check(after=_address)]  # ``HOST:PORT`` to listen on.
    tls: Tls = Tls()  # Without a ``ca_file``, anyone who reaches the port can send counters.


class FleetConfig(Section, frozen=True):
    """How the sidecars' summaries are read back from Prometheus."""

    # A bearer token, read for each query. Without one, a user and password in the URL are sent.
    token: Kept | None = None
    tls: Tls = Tls()  # For Prometheus. Redirects and proxy variables are not followed.
    # The time between the watcher's verdicts. After a slower one it rests for a quarter of that time.
    interval: Annotated[Period, Check(ge=0.5)] = 5
    timeout: Period = 30  # The time allowed for one query.
    stale_after: Period = 90  # The time without a sample after which a sidecar is out of view.


class Exporter(Section, frozen=True):
    """An exporter to scrape at a pace of its own."""

    url: Url  # Its metrics page.
    interval: Annotated[Period, Check(ge=0.1)] = 60  # The time between scrapes.
    deadline: Period = 60  # The time allowed for one scrape.


class RunConfig(Section, frozen=True):
    """The sidecar and the watcher. A flag of ``fabricwatch run`` wins over the setting of the same name."""

    logs: tuple[str, ...] = ()  # Globs of the files to follow. A folder means all below it.
    sysfs_root: Path = Path("/sys")  # Stands for /sys. In a container, mount the host's and name it here.
    exclude_devices: tuple[str, ...] = ()  # RDMA devices to leave alone, as names or shell patterns.
    # Exporters to read counters from. Credentials in a URL are sent as basic authentication.
    scrape: tuple[Url, ...] = ()
    exporters: tuple[Exporter, ...] = ()  # Exporters that need a slower pace.
    kernel_log: Path | None = None  # ``/dev/kmsg``, a syslog file or a FIFO.
    # NCCL's RAS port. One sidecar for each job is enough, since a query reaches every rank.
    ras: Annotated[str, Check(after=_address)] | None = None
    probe: Path | None = None  # The folder of the probe's files, usually /dev/shm.
    alertmanager: tuple[Url, ...] = ()  # Where to send alerts. List each peer, and never a load balancer.
    # ``:9478`` means every interface. Port 0 takes a free one and logs it.
    listen: Annotated[str, Check(after=_address)] = "127.0.0.1:9478"
    token: Kept | None = None  # A bearer token that every path but /healthz asks for.
    tls: Tls = Tls()  # Serves HTTPS.
    serve_evidence: bool = False  # Quote log lines and error messages in the status beyond loopback too.
    prometheus: Url | None = None  # Makes this daemon the fleet's watcher, which takes no logs or counters.
    # Prefer a local disk. By default ``$XDG_STATE_HOME/fabricwatch/HOST-HASH``, where the hash covers ``logs``,
    # ``sysfs_root``, ``scrape``, ``ras`` and ``listen``.
    state_dir: Path | None = None
    events: Path | None = None  # A file to append every event to, as JSON Lines. It may be rotated.
    switches: tuple[Switch, ...] = ()  # The switches to read from.
    otlp: Otlp | None = None  # Turns the OTLP receiver on.
    nvml: bool = False  # Read the GPUs through NVML, which needs the ``gpu`` extra.
    # This node's name, and the host name by default. A pod's ranks are accused on it.
    host: str | None = None
    namespace: str | None = None  # The jobs' namespace, for a sidecar in their pod.
    # The time between polls of sysfs and of ``scrape``.
    counter_interval: Annotated[Period, Check(ge=0.1)] = 1
    # The time between two runs of the rules. Logs are read twice as often, and RAS is asked at most half as often.
    evaluation_interval: Annotated[Period, Check(ge=0.05, le=1)] = 0.5
    save_interval: Annotated[Period, Check(ge=0.05)] = 10  # The time between two saves of the state.


class Config(Section, frozen=True):
    version: Literal[1] = 1  # The file's format.
    # The zone of stamps that name none: local, UTC, or a name such as Europe/Paris.
    timezone: Annotated[str, Check(after=_zone_name)] = "local"
    parser_dirs: tuple[Path, ...] = ()  # Folders with your own messages, step lines and counter names.
    # A CSV file, of up to 32 MiB, that says which NIC is on which switch port where LLDP does not.
    wiring: Path | None = None
    pause: PauseConfig = PauseConfig()
    ecn: EcnConfig = EcnConfig()
    link: LinkConfig = LinkConfig()
    stall: StallConfig = StallConfig()
    latency: LatencyConfig = LatencyConfig()
    buffer: BufferConfig = BufferConfig()
    baseline: BaselineConfig = BaselineConfig()
    acceptance: AcceptanceConfig = AcceptanceConfig()
    prometheus: PrometheusConfig = PrometheusConfig()
    fleet: FleetConfig = FleetConfig()
    run: RunConfig = RunConfig()

    @property
    def zone(self) -> tzinfo | None:
        """The zone of stamps that name none. None is the local one."""
        return _zone(self.timezone)


def _merged(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for key, value in over.items():
        below = result.get(key)
        both = isinstance(value, Mapping) and isinstance(below, Mapping)
        result[key] = _merged(result[key], value) if both else value
    return result


def _holds(layer: Mapping[str, Any], path: list[str]) -> bool:
    value = layer.get(path[0])
    return _holds(value, path[1:]) if path[1:] and isinstance(value, Mapping) else path[0] in layer


def load_config(path: Path | None = None, flags: Mapping[str, Any] | None = None) -> Config:
    """Raises FabricwatchError with the first wrong setting and where it was given."""
    path = path or (Path(named) if (named := os.environ.get("FABRICWATCH_CONFIG")) else None)
    flags = flags or {}
    stored = read_toml(path) if path else {}
    environment = from_environment(Config, "FABRICWATCH_")
    if not (stored or environment) and flags.keys() <= {"timezone"}:
        # Most commands are given no more than this, and so need not wait for the validators' import.
        with suppress(ValueError):  # the validators say what is wrong
            return Config(timezone=_zone_name(flags.get("timezone", "local")))
    try:
        return checked(Config, _merged(_merged(stored, environment), flags))
    except Mistake as mistake:
        where = mistake.where
        if _holds(flags, where):
            origin = "--" + where[-1].replace("_", "-")
        elif _holds(environment, where):
            origin = "FABRICWATCH_" + "__".join(where).upper()
        else:
            origin = f"{path}: {'.'.join(where)}"
        raise FabricwatchError(f"{origin}: {mistake}") from None
