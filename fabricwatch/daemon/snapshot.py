"""What the daemon keeps across restarts: file positions and the engine's state, in one file.

They are saved together, so after a crash the lines since the snapshot are read again into the state
that had not seen them. Nothing is skipped and nothing counts twice.
"""

import contextlib
import fcntl
import os
import threading
import time
import zlib
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec.structs import replace

from fabricwatch.config import RunConfig
from fabricwatch.errors import FabricwatchError, reason
from fabricwatch.sinks.atomic import replace_file
from fabricwatch.sources.logs.tail import Position
from fabricwatch.state.state import State

VERSION = 1
SLOW_AFTER = 30


class _Header(msgspec.Struct):
    version: int


class Snapshot(_Header):
    positions: list[Position] = []
    state: State = msgspec.field(default_factory=State)


def encode(positions: list[Position], state: State) -> bytes:
    """Leaves out quiet switch queues: there can be tens of thousands, and their next sample restores them."""
    ports = state.ports
    evidence = ports.troubled | ports.hot | ports.storming
    kept = {k: p for k, p in ports.ports.items() if "switch_port" not in p.labels or k in evidence}
    return msgspec.json.encode(Snapshot(VERSION, positions, replace(state, ports=replace(ports, ports=kept))))


def default_folder(run: RunConfig, host: str) -> Path:
    """One for each set of inputs, since home folders are often shared between nodes."""
    inputs = repr(
        ([os.path.abspath(g) for g in run.logs], str(run.sysfs_root), run.scrape, run.ras, run.listen)
    )
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(home, "fabricwatch", f"{host}-{zlib.crc32(inputs.encode(errors='replace')):08x}")


class Store:
    """Writes in a thread of its own, so that a slow or hung disk holds up no alert."""

    def __init__(self, folder: Path, problem: Callable[[str], None]) -> None:
        self.folder, self._path, self._problem = folder, folder / "state.json", problem
        self.damage: str | None = None
        self.failure: str | None = None
        self._writer: threading.Thread | None = None
        self._began = 0.0
        try:
            folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            self._lock = os.open(folder / "lock", os.O_CREAT | os.O_RDWR, 0o600)
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FabricwatchError(
                f"{folder} is in use by another fabricwatch: give this one its own --state-dir"
            ) from None
        except OSError as error:
            raise FabricwatchError(f"cannot use the state folder {folder}: {reason(error)}") from None

    def load(self, check: Callable[[State], object]) -> Snapshot:
        """``check`` raises for a state that has the right shape but cannot be used."""
        try:
            data = self._path.read_bytes()
            if (version := msgspec.json.decode(data, type=_Header).version) > VERSION:
                raise FabricwatchError(
                    f"{self._path} is of format {version}, from a newer fabricwatch: upgrade, or delete it"
                )
            snapshot = msgspec.json.decode(data, type=Snapshot)
            check(snapshot.state)
            return snapshot
        except FileNotFoundError:
            pass
        except OSError as error:
            raise FabricwatchError(f"cannot read {self._path}: {reason(error)}") from None
        except FabricwatchError:
            raise
        except Exception as error:
            aside = self._path.with_suffix(".damaged")
            with contextlib.suppress(OSError):
                self._path.replace(aside)
            self._problem("state_damaged")
            self.damage = (
                f"the saved state was damaged ({reason(error):.100}) and is now {aside}; logs are read again"
            )
        return Snapshot(VERSION)

    @property
    def busy(self) -> bool:
        return self._writer is not None and self._writer.is_alive()

    @property
    def trouble(self) -> str | None:
        if self.busy and time.monotonic() - self._began > SLOW_AFTER:
            return f"cannot save the state in {self.folder}: no answer for over {SLOW_AFTER} s"
        return self.failure

    def save(self, data: bytes) -> None:
        """Not while it is busy. A failure leaves the last good snapshot as it was."""
        self._began = time.monotonic()
        self._writer = threading.Thread(target=self._write, args=(data,), name="state", daemon=True)
        self._writer.start()

    def wait(self, timeout: float) -> None:
        if self._writer:
            self._writer.join(timeout)

    def _write(self, data: bytes) -> None:
        try:
            # The folder is locked, so one name serves every draft, and kills leave no litter.
            replace_file(self._path, data, self._path.with_suffix(".tmp"), mode=0o600)
            self.failure = self.damage = None
        except OSError as error:
            self.failure = f"cannot save the state in {self.folder}: {reason(error)}"
            self._problem("state_not_saved")
