"""Compiles the probe on first use, into the user's cache."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from fabricwatch.errors import FabricwatchError, reason
from fabricwatch.resources import shipped

# NCCL unloads a plugin after its last communicator. With nodelete it stays, so a process has only one file.
FLAGS = ("-std=gnu11", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-pthread", "-Wl,-z,nodelete,-z,now")
DEFAULT_FOLDER = "/dev/shm"  # every node has it, and it is memory
COMPILE_SECONDS = 120


def _name() -> str:
    """Names the library after all that it depends on, since nodes of several kinds can share a home."""
    digest = hashlib.sha256(repr((FLAGS, platform.libc_ver())).encode())
    for source in sorted(shipped("probe").glob("*.[ch]")):
        digest.update(source.read_bytes())
    return f"libfabricwatch-probe-{platform.machine()}-{digest.hexdigest()[:12]}.so"


def library() -> Path:
    """Returns the path of the built plugin. Raises FabricwatchError if it cannot be built."""
    if (ready := shipped("probe") / _name()).is_file():
        return ready  # the container image has it beside its source
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")).absolute()
    path = cache / "fabricwatch" / ready.name
    try:
        if not path.is_file():
            _compile(path)
    except OSError as error:
        raise FabricwatchError(
            f"cannot build the probe in {path.parent}: {reason(error)}; set XDG_CACHE_HOME to another folder"
        ) from None
    return path


def _compiler() -> list[str]:
    try:
        named = shlex.split(os.environ.get("CC", ""))
    except ValueError as error:
        raise FabricwatchError(f"CC is not a command: {error}") from None
    for command in [named] if named else [["cc"], ["gcc"], ["clang"]]:
        if shutil.which(command[0]):
            return command
    missing = f"CC names {named[0]}, which was not found" if named else "install gcc or clang, or set CC"
    raise FabricwatchError(f"building the probe needs a C compiler: {missing}")


def _compile(path: Path) -> None:
    """Builds under another name first, since many ranks may ask at once and none may load half a library."""
    compiler, sources = _compiler(), sorted(shipped("probe").glob("*.c"))
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        built = Path(folder) / path.name
        command = [*compiler, *FLAGS, "-o", str(built), *map(str, sources)]
        try:
            result = subprocess.run(
                command, capture_output=True, text=True, errors="replace", timeout=COMPILE_SECONDS
            )
        except subprocess.TimeoutExpired:
            raise FabricwatchError(f"{compiler[0]} did not build the probe in {COMPILE_SECONDS} s") from None
        if result.returncode or not built.is_file():
            lines = result.stderr.splitlines() or [f"exit status {result.returncode}"]
            why = next((line for line in lines if "error" in line), lines[0])
            raise FabricwatchError(f"{compiler[0]} could not build the probe: {why}")
        built.replace(path)
