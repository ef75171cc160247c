"""Runs the user's sweep, with no shell in between."""

import contextlib
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from fabricwatch.errors import FabricwatchError, reason

_PROGRAM = re.compile(r"\w{1,32}_perf", re.ASCII)
_FAILURE = re.compile(rb"Test (?:NCCL failure|CUDA failure|timeout)[^\n]{0,200}")
_TAIL = 1 << 16


def program_name(command: Sequence[str]) -> str:
    """Returns a name for a sweep's file. Older nccl-tests do not print their own, so the file carries it."""
    names = (os.path.basename(word) for word in command)
    return next((name for name in names if _PROGRAM.fullmatch(name)), "sweep")


def ending(status: int) -> str:
    return f"exited with status {status}" if status > 0 else f"was ended by signal {-status}"


@contextlib.contextmanager
def launched(command: Sequence[str]) -> Iterator[Path]:
    """A file with the command's output. Messages leave out its arguments, which can hold secrets."""
    if not command:
        raise FabricwatchError("--launch needs a command: --launch -- srun all_reduce_perf -b 8 -e 8G -f 2")
    name = program_name(command)
    with (
        tempfile.TemporaryDirectory(prefix="fabricwatch-") as folder,
        open(Path(folder, name), "w+b") as output,
    ):
        try:
            status = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=output, check=False).returncode
        except OSError as error:
            raise FabricwatchError(f"cannot launch {command[0]}: {reason(error)}") from None
        if status:
            output.seek(max(0, output.seek(0, os.SEEK_END) - _TAIL))
            found = _FAILURE.search(output.read(_TAIL))
            raise FabricwatchError(
                f"{command[0]} {ending(status)}" + (f": {found[0].decode(errors='replace')}" if found else "")
            )
        yield Path(folder, name)
