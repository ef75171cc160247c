"""Which NCCL and PyTorch are installed, told from names on disk. Nothing is imported or loaded."""

import glob
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress

Version = tuple[int, ...]

SYSTEM_LIBRARIES = ("/usr/lib/*-linux-gnu", "/usr/lib64", "/usr/local/lib", "/usr/local/cuda/lib64")

_VERSION = re.compile(r"v?(\d{1,2})\.(\d{1,2})(?:\.(\d{1,3}))?(?:[-+.][\w.+-]*)?", re.ASCII)


def parse_version(text: str) -> Version | None:
    """Takes ``2.27``, ``2.27.7``, ``v2.27.7-1``, ``2.27.7+cuda12.9``, and ``22707`` as the API gives it."""
    if match := _VERSION.fullmatch(text.strip()) or re.fullmatch(r"(2)(\d\d)(\d\d)", text.strip()):
        return tuple(int(part) for part in match.groups() if part is not None)
    return None


def spelled(version: Version) -> str:
    return ".".join(map(str, version))


def _prefixes(environment: Mapping[str, str]) -> list[str]:
    """fabricwatch often has an environment of its own, so the active one comes first."""
    return [environment[name] for name in ("VIRTUAL_ENV", "CONDA_PREFIX") if environment.get(name)]


def _named(folders: list[str], pattern: str) -> Iterator[tuple[Version, str]]:
    for folder in dict.fromkeys(filter(None, folders)):
        with suppress(OSError):
            for name in sorted(os.listdir(folder)):
                if (match := re.fullmatch(pattern, name)) and (version := parse_version(match[1])):
                    yield version, os.path.join(folder, name)


def wheels(name: str, environment: Mapping[str, str]) -> list[tuple[Version, str]]:
    """``name`` is a pattern."""
    active = [glob.glob(f"{glob.escape(p)}/lib/python3*/site-packages") for p in _prefixes(environment)]
    folders = [*(folder for found in active for folder in sorted(found)), *sys.path]
    return list(_named(folders, rf"{name}-(.+)\.dist-info"))


def library_folders(environment: Mapping[str, str]) -> list[str]:
    homes = [*filter(None, [environment.get("NCCL_HOME")]), *_prefixes(environment)]
    system = [folder for pattern in SYSTEM_LIBRARIES for folder in sorted(glob.glob(pattern))]
    folders = [
        *environment.get("LD_LIBRARY_PATH", "").split(":"),
        *(f"{home}/lib" for home in homes),
        *system,
    ]
    return list(filter(None, folders))


def installed_nccl(environment: Mapping[str, str]) -> list[tuple[Version, str]]:
    """Each copy and where it is."""
    libraries = _named(library_folders(environment), r"libnccl\.so\.(\d+\.\d+\.\d+)")
    return [*wheels(r"nvidia_nccl(?:_cu\d+)?", environment), *libraries]
