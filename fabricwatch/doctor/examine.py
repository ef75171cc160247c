"""Runs every check."""

import os
import re
import socket
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from fabricwatch.config import Config
from fabricwatch.doctor import node
from fabricwatch.doctor.advice import INSPECTOR, Situation, advise
from fabricwatch.doctor.findings import Check, Findings
from fabricwatch.doctor.folders import followed_folder
from fabricwatch.doctor.logs import Logs, log_checks, sample_logs
from fabricwatch.doctor.versions import (
    Version,
    installed_nccl,
    library_folders,
    parse_version,
    spelled,
    wheels,
)
from fabricwatch.errors import FabricwatchError
from fabricwatch.events import short_host
from fabricwatch.masking import mask
from fabricwatch.parsing.tables import Tables
from fabricwatch.sources.node.sysfs import NicReader
from fabricwatch.text import printable
from fabricwatch.verdict import listed

_SECRET_NAME = re.compile(r"TOKEN|SECRET|PASS|CREDENTIAL|AUTH|(?<![A-Z])(?:API)?KEY", re.IGNORECASE)
_SECRET_IN_URL = re.compile(r"(?<=://).*(?=@)|(?<=\?).+", re.DOTALL)


def _shown(environment: Mapping[str, str]) -> dict[str, str]:
    return {
        printable(name): "(hidden)"
        if _SECRET_NAME.search(name)
        else _SECRET_IN_URL.sub("(hidden)", mask(printable(value)))
        for name, value in sorted(environment.items())
        if name.startswith(("NCCL_", "RCCL_", "TORCH_"))
    }


def _nccl(given: Version | None, logs: Logs, environment: Mapping[str, str]) -> tuple[Version | None, Check]:
    """Of several, the oldest: what works there works in the others."""
    found = {given: "--nccl-version"} if given else logs.versions
    found = found or dict(reversed(installed_nccl(environment)))
    if not found:
        return None, Check("nccl", "note", "version unknown: give a job's log or --nccl-version")
    version = min(found)
    text = f"{spelled(version)}, from {printable(found[version])}"
    if others := [spelled(other) for other in sorted(found)[1:]]:
        return version, Check(
            "nccl", "note", f"{text}; also found {listed(others)}: choose with --nccl-version"
        )
    return version, Check(
        "nccl", "ok", text + ("" if given or logs.versions else "; a job may bring its own")
    )


def _out_of_reach(version: Version | None, logs: Logs) -> Iterator[Check]:
    if version and version < (2, 26) and not logs.stamped:
        yield Check(
            "nccl", "blind", "before 2.26 its lines have no times: stalls are timed by step lines, or live"
        )
    if version and version < (2, 27):
        yield Check(
            "nccl",
            "blind",
            "before 2.27 there is neither the probe nor Inspector, so no collective's time is measured",
        )


def _inspector(environment: Mapping[str, str]) -> str | None:
    paths = (os.path.abspath(f"{folder}/{INSPECTOR}") for folder in library_folders(environment))
    return next((path for path in paths if path.isprintable() and os.path.isfile(path)), None)


def examine(
    config: Config, logs: Sequence[str], nccl_version: str | None, environment: Mapping[str, str]
) -> Findings:
    run, given = config.run, parse_version(nccl_version or "")
    if nccl_version is not None and not (given and given >= (2,)):
        raise FabricwatchError("--nccl-version: should be a version such as 2.27.7")
    if run.sysfs_root != Path("/sys") and not run.sysfs_root.is_dir():
        raise FabricwatchError(f"--sysfs-root: {run.sysfs_root} is not a folder")
    if "" in logs:
        raise FabricwatchError("a path is empty")
    host, tables = short_host(run.host or socket.gethostname()), Tables(config.parser_dirs)
    sampled = sample_logs(logs or run.logs, config, tables)
    version, source = _nccl(given, sampled, environment)
    devices, nic_checks = node.nics(NicReader(run.sysfs_root, host, tables.counters, run.exclude_devices))
    needed = {*(switch.channel for switch in run.switches), *["otlp"] * bool(run.otlp), *["gpu"] * run.nvml}
    checks = [
        source, *_out_of_reach(version, sampled), *log_checks(sampled, bool(logs or run.logs)), *nic_checks,
        node.ras(run.ras, version), *node.namespaces(sampled.processes, host), node.gpus(host, run.nvml),
        *node.extras(needed),
    ]  # fmt: skip
    torch = next((found for found, _ in wheels("torch", environment)), None)
    return Findings(
        host=host, nccl_version=spelled(version) if version else None, devices=devices, checks=checks,
        environment=_shown(environment),
        settings=advise(
            Situation(version, torch, environment, sampled, _inspector(environment), followed_folder(run.logs, host))
        ),
    )  # fmt: skip
