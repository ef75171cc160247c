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

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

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


Number = Annotated[float, BeforeValidator(_no_boolean), Field(allow_inf_nan=False)]
Whole = Annotated[int, BeforeValidator(_no_boolean), Field(gt=0, lt=2**63)]
Seconds = Annotated[Number, Field(ge=0, le=86400)]
Period = Annotated[Number, Field(gt=0, le=86400)]
Share = Annotated[Number, Field(gt=0, lt=1)]
Multiple = Annotated[Number, Field(gt=1, le=1000)]
Steps = Annotated[Whole, Field(ge=3, le=1000)]
Url = Annotated[str, AfterValidator(_url)]


class _Section(BaseModel):
    # Building the validators is a fifth of a command's start-up, so the defaults are made without them.
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class PauseConfig(_Section):
    storm_share: Share = 0.5
    storm_after: Period = 10
    keep_firing_for: Seconds = 30


class EcnConfig(_Section):
    ratio: Share = 0.001
    min_packets: Whole = 10_000
    keep_firing_for: Seconds = 30


class LinkConfig(_Section):
    flaps: Annotated[Whole, Field(ge=2, le=16)] = 2
    flap_window: Period = 600
    retransmit_ratio: Share = 0.0001
    wait_multiple: Multiple = 10
    keep_firing_for: Seconds = 60


class StallConfig(_Section):
    floor: Period = 5
    gap_multiple: Multiple = 3
    startup_steps: Steps = 10
    allowance: Period = 600
    critical_after: Period = 60


class LatencyConfig(_Section):
    node_departure: Share = 0.15
    min_wait_share: Share = 0.02
    incident_share: Share = 0.05
    critical_share: Share = 0.25
    critical_after: Period = 60
    baseline_multiple: Multiple = 1.5
    tail_rise: Share = 0.15
    baseline_steps: Steps = 12
    persist_steps: Steps = 10
    spike_share: Share = 0.1


class BufferConfig(_Section):
    share: Share = 0.8
    bytes: Whole = 4 << 20
    capacity_bytes: Whole | None = None
    for_: Seconds = Field(default=10, alias="for")
    keep_firing_for: Seconds = 30


class BaselineConfig(_Section):
    archive: Path | None = None
    tolerance: Annotated[Number, Field(gt=0, le=10)] = 0.15


class AcceptanceConfig(_Section):
    """The specification that sweeps are judged against. What is left out is not asked for."""

    nics: Whole | None = None
    line_rate: Annotated[Number, Field(gt=0, le=100_000)] | None = None  # Gb/s of one NIC
    min_bus_bandwidth: Annotated[Number, Field(gt=0, le=100_000)] | None = None  # GB/s
    pass_share: Share = 0.9
    fail_share: Share = 0.8
    collectives: tuple[str, ...] = ()
    ring: bool = False
    nodes: Whole | None = None
    gpus_per_node: Whole | None = None
    hosts: str | None = None
    transport: str | None = None
    gpudirect: bool | None = None


class PrometheusConfig(_Section):
    """What only the generated rules need."""

    job: Annotated[str, AfterValidator(_pattern)] = ".*fabricwatch.*"
    window: Annotated[Whole, Field(le=86400)] = 60
    down_for: Seconds = 120
    blind_for: Seconds = 600


class Secret(_Section):
    """Kept out of the settings, so that they can be shown and shared."""

    file: Path | None = None
    env: str | None = None

    def read(self) -> str:
        if self.file:
            try:
                return decode(self.file.read_bytes()).replace("\r\n", "\n").strip("\r\n")
            except OSError as error:
                raise FabricwatchError(f"cannot read {self.file}: {reason(error)}") from None
        if not self.env or self.env not in os.environ:
            raise FabricwatchError(f"the variable {self.env} is not set")
        return os.environ[self.env]

    @model_validator(mode="before")
    @classmethod
    def _has_one_place(cls, value: object) -> object:
        if not isinstance(value, Mapping) or len(value) != 1:
            raise ValueError('should be { file = "PATH" } or { env = "NAME" }')
        return value


class Tls(_Section):
    ca_file: Path | None = None
    cert_file: Path | None = None
    key_file: Path | None = None
    server_name: str | None = None


class Switch(_Section):
    channel: Literal["gnmi", "snmp", "sonic"]
    address: str  # HOST:PORT; for sonic also the path of a Unix socket
    name: str | None = None  # the address's host by default
    interval: Annotated[Period, Field(ge=0.1)] = 10
    deadline: Period = 10
    platform: Literal["openconfig", "arista", "cumulus", "sonic"] = "openconfig"  # gnmi
    tls: Tls = Tls.model_construct()
    plaintext: bool = False  # gnmi without TLS
    username: str | None = None
    password: Secret | None = None  # also SNMP v3's for authentication
    community: Secret | None = None  # SNMP v2c
    privacy_password: Secret | None = None  # SNMP v3
    auth_protocol: Literal["sha", "sha256", "sha512", "md5"] = "sha"
    privacy_protocol: Literal["aes", "aes256"] = "aes"


class Otlp(_Section):
    listen: Annotated[str, AfterValidator(_address)]
    tls: Tls = Tls.model_construct()  # with a certificate, TLS; with a CA too, clients must show one


class FleetConfig(_Section):
    """How the sidecars' summaries are read back from Prometheus."""

    token: Secret | None = None
    tls: Tls = Tls.model_construct()
    interval: Annotated[Period, Field(ge=0.5)] = 5
    timeout: Period = 30
    stale_after: Period = 90


class Exporter(_Section):
    """One to scrape at a pace of its own."""

    url: Url
    interval: Annotated[Period, Field(ge=0.1)] = 60
    deadline: Period = 60


class RunConfig(_Section):
    logs: tuple[str, ...] = ()
    sysfs_root: Path = Path("/sys")
    exclude_devices: tuple[str, ...] = ()
    scrape: tuple[Url, ...] = ()
    exporters: tuple[Exporter, ...] = ()
    kernel_log: Path | None = None
    ras: Annotated[str, AfterValidator(_address)] | None = None
    probe: Path | None = None  # the folder of the probe's files
    alertmanager: tuple[Url, ...] = ()
    listen: Annotated[str, AfterValidator(_address)] = "127.0.0.1:9478"
    token: Secret | None = None
    tls: Tls = Tls.model_construct()  # with a certificate, TLS; with a CA too, clients must show one
    serve_evidence: bool = False
    prometheus: Url | None = None  # makes this daemon the fleet's watcher
    state_dir: Path | None = None
    events: Path | None = None
    switches: tuple[Switch, ...] = ()
    otlp: Otlp | None = None
    nvml: bool = False
    host: str | None = None
    namespace: str | None = None  # of the jobs, for a sidecar in their pod
    counter_interval: Annotated[Period, Field(ge=0.1)] = 1
    # Between two runs of the rules. Logs are read twice as often, and RAS is asked at most half as often.
    evaluation_interval: Annotated[Period, Field(ge=0.05, le=1)] = 0.5
    save_interval: Annotated[Period, Field(ge=0.05)] = 10  # between two saves of the state


class Config(_Section):
    version: Literal[1] = 1
    timezone: Annotated[str, AfterValidator(_zone_name)] = "local"
    parser_dirs: tuple[Path, ...] = ()
    wiring: Path | None = None
    pause: PauseConfig = PauseConfig.model_construct()
    ecn: EcnConfig = EcnConfig.model_construct()
    link: LinkConfig = LinkConfig.model_construct()
    stall: StallConfig = StallConfig.model_construct()
    latency: LatencyConfig = LatencyConfig.model_construct()
    buffer: BufferConfig = BufferConfig.model_construct()
    baseline: BaselineConfig = BaselineConfig.model_construct()
    acceptance: AcceptanceConfig = AcceptanceConfig.model_construct()
    prometheus: PrometheusConfig = PrometheusConfig.model_construct()
    fleet: FleetConfig = FleetConfig.model_construct()
    run: RunConfig = RunConfig.model_construct()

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


def _environment() -> dict[str, Any]:
    # The import is a tenth of a command's start-up, and most runs set no variable.
    if not any(name.upper().startswith("FABRICWATCH_") for name in os.environ):
        return {}
    from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsError

    class Variables(Config, BaseSettings):  # type: ignore[misc]  # both have a model_config
        pass

    try:
        return EnvSettingsSource(Variables, env_prefix="FABRICWATCH_", env_nested_delimiter="__")()
    except SettingsError as error:
        raise FabricwatchError(f"FABRICWATCH_* variables: {error}; write lists as JSON") from None


def load_config(path: Path | None = None, flags: Mapping[str, Any] | None = None) -> Config:
    """Raises FabricwatchError with the first wrong setting and where it was given."""
    path = path or (Path(named) if (named := os.environ.get("FABRICWATCH_CONFIG")) else None)
    flags = flags or {}
    stored = read_toml(path) if path else {}
    environment = _environment()
    if not (stored or environment) and flags.keys() <= {"timezone"}:
        with suppress(ValueError):  # the validators say what is wrong
            return Config.model_construct(timezone=_zone_name(flags.get("timezone", "local")))
    try:
        return Config.model_validate(_merged(_merged(stored, environment), flags))
    except ValidationError as error:
        first = error.errors()[0]
        where = [part for part in first["loc"] if isinstance(part, str)]
        problem = "unknown setting" if first["type"] == "extra_forbidden" else first["msg"]
        if _holds(flags, where):
            origin = "--" + where[-1].replace("_", "-")
        elif _holds(environment, where):
            origin = "FABRICWATCH_" + "__".join(where).upper()
        else:
            origin = f"{path}: {'.'.join(where)}"
        problem = problem.removeprefix("Value error, ").removeprefix("Input ").replace("tuple", "list")
        raise FabricwatchError(f"{origin}: {problem}") from None
