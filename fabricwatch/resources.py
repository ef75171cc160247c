"""Finds the shipped ``parsers/``, ``alerts/`` and ``probe/`` folders, and reads the TOML tables in the first."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
import tomli  # the standard library's reader, compiled: every command reads the shipped tables

from fabricwatch.errors import FabricwatchError, reason
from fabricwatch.text import decode

TABLE_VERSION = 1
SECTIONS = frozenset(
    {"counter", "exporter", "gnmi", "otlp", "progress", "signature", "snmp", "sonic", "subscription", "nvue"}
)
# The two large tables have a folder each, with one numbered file for each family of programs.
SUBFOLDERS = {"signature": "signatures", "progress": "progress"}
MAX_TOML_BYTES = 1 << 20

Row = TypeVar("Row")


def shipped(name: Literal["parsers", "alerts", "probe"]) -> Path:
    package = Path(__file__).parent
    checkout = package.parent / name
    installed = package / "_data" / name
    return installed if installed.is_dir() else checkout


def read_toml(path: Path) -> dict[str, Any]:
    """Reads TOML as editors save it, with or without a byte-order mark."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_TOML_BYTES + 1)
        if len(data) > MAX_TOML_BYTES:
            raise FabricwatchError(f"{path}: larger than the limit of 1 MiB")
        return tomli.loads(decode(data).replace("\r\n", "\n").replace("\r", "\n"))
    except OSError as error:
        raise FabricwatchError(f"cannot read {path}: {reason(error)}") from None
    except ValueError as error:  # also a number with thousands of digits
        raise FabricwatchError(f"{path}: not valid TOML: {error}") from None
    except RecursionError:
        raise FabricwatchError(f"{path}: nested too deeply") from None


@cache
def _table_files(folder: Path) -> list[tuple[Path, dict[str, Any]]]:
    if not folder.is_dir():
        raise FabricwatchError(f"parser_dirs: {folder} is not a folder")
    files = [(path, read_toml(path)) for path in sorted(folder.glob("*.toml"))]
    for path, document in files:
        if document.get("version") != TABLE_VERSION:
            raise FabricwatchError(f"{path}: needs 'version = {TABLE_VERSION}' at the top")
        if unknown := document.keys() - SECTIONS - {"version"}:
            raise FabricwatchError(f"{path}: unknown table {min(unknown)!r}")
    return files


def load_rows(section: str, row_type: type[Row], user_folders: Sequence[Path] = ()) -> list[Row]:
    """Every ``[[section]]`` row, in the order in which they are tried.

    The user's folders come before the shipped one, and a folder's files go by name.
    """
    rows: list[Row] = []
    for folder in (*user_folders, shipped("parsers") / SUBFOLDERS.get(section, "")):
        for path, document in _table_files(folder):
            table = document.get(section, [])
            if not isinstance(table, list):
                raise FabricwatchError(f"{path}: write [[{section}]], with double brackets")
            for number, row in enumerate(table, 1):
                try:
                    rows.append(msgspec.convert(row, row_type))
                except msgspec.ValidationError as error:
                    raise FabricwatchError(f"{path}: [[{section}]] number {number}: {error}") from None
    return rows
