"""Files that are replaced whole or not at all."""

import contextlib
import os
import secrets
import stat
from collections.abc import Iterable
from pathlib import Path

from fabricwatch.errors import FabricwatchError, reason


def check_writable(path: Path) -> None:
    """Finds the usual mistakes before a sweep has spent GPU time."""
    target = Path(os.path.realpath(path))
    if os.path.exists(path) and not os.path.isfile(path):
        raise FabricwatchError(f"cannot write {path}: it is not a regular file")
    if not os.path.isdir(target.parent):
        raise FabricwatchError(f"cannot write {path}: its folder does not exist")
    if not os.access(target.parent, os.W_OK):
        raise FabricwatchError(f"cannot write {path}: its folder is not writable")


def check_output(path: Path, inputs: Iterable[Path | None]) -> None:
    """Checks that a command can write there, and would not replace what it was given to read."""
    check_writable(path)
    if os.path.realpath(path) in map(os.path.realpath, filter(None, inputs)):
        raise FabricwatchError(f"{path} is also an input: write to another file")


def write_atomically(path: Path, data: bytes) -> None:
    """Writes a file that the user named. It keeps its mode, and a link keeps its target."""
    check_writable(path)
    target = Path(os.path.realpath(path))
    # Not named *.prom, or node_exporter would read the draft.
    draft = target.with_name(f".fabricwatch-{secrets.token_hex(8)}.tmp")
    try:
        replace_file(
            target, data, draft, mode=stat.S_IMODE(target.stat().st_mode) if target.exists() else None
        )
    except OSError as error:
        raise FabricwatchError(f"cannot write {path}: {reason(error)}") from None


def replace_file(target: Path, data: bytes, draft: Path, *, mode: int | None) -> None:
    """Writes ``draft``, syncs it and renames it to ``target``. Raises OSError, with the target unchanged.

    Without a ``mode``, the umask decides. A draft that a killed writer left behind is replaced.
    """
    try:
        draft.unlink(missing_ok=True)
        created = os.open(draft, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o666 if mode is None else mode)
        with open(created, "wb") as file:
            if mode is not None and stat.S_IMODE(os.fstat(created).st_mode) & mode != mode:
                os.fchmod(created, mode)  # the umask took some of it away
            file.write(data)
            file.flush()
            os.fsync(created)
        draft.replace(target)
    except BaseException:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise
