"""A finished recording: written at once, or played against the clock."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from gzip import compress
from operator import itemgetter
from pathlib import Path
from typing import Any

from fabricwatch.errors import FabricwatchError, reason
from fabricwatch.simulate.output import KERNEL_LOG, TRAIN_LOG, Output, contained

Clock = Callable[[], float]
Sleep = Callable[[float], object]


class Recording:
    def __init__(self, label: dict[str, Any], output: Output, end: float) -> None:
        self.label = label
        self._output, self._end = output, end
        for entries in output.logs.values():
            entries.sort(key=itemgetter(0))

    def files(self) -> Iterator[tuple[str, bytes]]:
        """Each file's path within the folder, and its content."""
        for path, entries in self._output.logs.items():
            yield path, "".join(f"{text}\n" for _, _, text in entries).encode()
        for path, (_, data) in self._output.blobs.items():
            yield path, data

    def console(self) -> str:
        """What the job prints, as one stream. Inspector records, dumps and counters are not in it."""
        return "".join(text for _, text in self._console())

    def write(self, folder: Path | str, gzip: bool = False) -> None:
        """Writes the folder, and the label beside it. Refuses to replace anything."""
        with self._claimed(Path(folder)) as root:
            for path, data in self.files():
                if gzip:
                    _append(root / f"{path}.gz", compress(data, 6, mtime=0))
                else:
                    _append(root / path, data)

    def play(self, folder: Path | str, now: Clock = time.time, sleep: Sleep = time.sleep) -> None:
        """As ``write``, but each line appears when the clock reaches it."""
        logs, blobs = self._output.logs, self._output.blobs
        items = [(at, path, f"{text}\n".encode()) for path in logs for at, _, text in logs[path]]
        items += [(at, path, data) for path, (at, data) in blobs.items()]
        with self._claimed(Path(folder)) as root:
            for at, path, data in sorted(items, key=itemgetter(0)):
                _wait(at, now, sleep)
                _append(root / path, data)
        _wait(self._end, now, sleep)

    def play_console(self, now: Clock = time.time, sleep: Sleep = time.sleep) -> Iterator[str]:
        """As ``console``, but yields each line when the clock reaches it."""
        for at, text in self._console():
            _wait(at, now, sleep)
            yield text
        _wait(self._end, now, sleep)

    def _console(self) -> list[tuple[float, str]]:
        lines = []
        for path, entries in self._output.logs.items():
            if path.startswith("nccl/") and not self.label["timezone"]:
                lines += [(at, contained(at + skew, text) + "\n") for at, skew, text in entries]
            elif path.startswith("nccl/") or path in (TRAIN_LOG, KERNEL_LOG):
                lines += [(at, text + "\n") for at, _, text in entries]
        return sorted(lines, key=itemgetter(0))

    @contextmanager
    def _claimed(self, folder: Path) -> Iterator[Path]:
        try:
            require_empty(folder)
            folder = folder if folder.name not in ("", "..") else folder.resolve()
            label = folder.with_name(f"{folder.name}.json")
            if label.exists() or label.is_symlink():
                raise FabricwatchError(f"{label}: already exists, and the label would replace it")
            folder.mkdir(parents=True, exist_ok=True)
            with label.open("x") as file:
                file.write(json.dumps(self.label, indent=1) + "\n")
            yield folder
        except OSError as error:
            raise FabricwatchError(f"{error.filename or folder}: {reason(error)}") from None


def require_empty(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FabricwatchError(f"{folder}: already exists and is not an empty folder")


def _append(path: Path, data: bytes) -> None:
    path.parent.mkdir(exist_ok=True)
    with path.open("ab") as file:
        file.write(data)


def _wait(at: float, now: Clock, sleep: Sleep) -> None:
    if (ahead := at - now()) > 0:
        sleep(ahead)
