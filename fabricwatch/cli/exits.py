"""How a command ends: one line for an error, and nothing for a closed pipe."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator

from fabricwatch.errors import FabricwatchError, plain, reason


class OutputClosed(Exception):
    """The reader has had enough. Typer would turn the BrokenPipeError itself into exit 1."""

    def __init__(self, status: int = 0) -> None:
        self.status = status


def complain(message: str) -> None:
    with contextlib.suppress(OSError):
        print(f"fabricwatch: {plain(message)}", file=sys.stderr)


def _fill_closed_outputs() -> None:
    """Otherwise the next file to be opened would take their place."""
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        if getattr(sys, name) is None:
            if (null := os.open(os.devnull, os.O_WRONLY)) != descriptor:
                os.dup2(null, descriptor)
                os.close(null)
            setattr(sys, name, os.fdopen(descriptor, "w", closefd=False))


def run_quietly(command: Callable[[], int]) -> int:
    _fill_closed_outputs()
    for stream in (sys.stdout, sys.stderr):
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(errors="backslashreplace")
    status = 0
    try:
        status = command()
        sys.stdout.flush()
    except OutputClosed as closed:
        return closed.status
    except BrokenPipeError:
        pass
    except KeyboardInterrupt:
        return 130
    except FabricwatchError as error:
        complain(str(error))
        return 2
    except OSError as error:
        complain(f"{error.filename or 'cannot write the output'}: {reason(error)}")
        return 2
    return status


@contextlib.contextmanager
def until_output_closes(status: int = 0) -> Iterator[None]:
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        raise OutputClosed(status) from None
