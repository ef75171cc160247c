"""What the daemon keeps across restarts: file positions and the engine's state, in one file.

They are saved together, so after a crash the lines since the snapshot are read again into the state
that had not seen them. Nothing is skipped and nothing counts twice.
"""

import fcntl
import os
from pathlib import Path

import msgspec

from fabricwatch.errors import FabricwatchError, reason
from fabricwatch.sources.tail import Position
from fabricwatch.state.recorder import State

VERSION = 1


class _Header(msgspec.Struct):
    version: int


class Snapshot(_Header):
    positions: list[Position] = []
    state: State = msgspec.field(default_factory=State)


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder, self._path = folder, folder / "state.json"
        self.trouble: str | None = None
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

    def load(self) -> Snapshot:
        try:
            data = self._path.read_bytes()
            if (version := msgspec.json.decode(data, type=_Header).version) > VERSION:
                raise FabricwatchError(f"{self._path} is of format {version}, from a newer fabricwatch")
            return msgspec.json.decode(data, type=Snapshot)
        except FileNotFoundError:
            pass
        except OSError as error:
            raise FabricwatchError(f"cannot read {self._path}: {reason(error)}") from None
        except (ValueError, RecursionError) as error:
            aside = self._path.with_suffix(".damaged")
            self._path.replace(aside)
            self.trouble = f"the saved state was damaged ({error}) and is now {aside}; logs are read again"
        return Snapshot(VERSION)

    def save(self, data: bytes) -> bool:
        """A failure leaves the last good snapshot as it was."""
        draft = self._path.with_suffix(".tmp")
        try:
            with open(os.open(draft, os.O_CREAT | os.O_WRONLY | os.O_TRUNC, 0o600), "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self._path)
        except OSError as error:
            self.trouble = f"cannot save the state in {self.folder}: {reason(error)}"
            return False
        self.trouble = None
        return True

    def close(self) -> None:
        os.close(self._lock)
