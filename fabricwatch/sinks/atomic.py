"""Files that are replaced whole or not at all."""

import contextlib
import os
import secrets
import stat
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


def write_atomically(path: Path, data: bytes) -> None:
    check_writable(path)
    target = Path(os.path.realpath(path))
    # Not named *.prom, or node_exporter would read the draft.
    draft = target.with_name(f".fabricwatch-{secrets.token_hex(8)}.tmp")
    try:
        with open(draft, "xb") as file:
            with contextlib.suppress(FileNotFoundError):
                os.fchmod(file.fileno(), stat.S_IMODE(target.stat().st_mode))
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise FabricwatchError(f"cannot write {path}: {reason(error)}") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
