"""A private temporary folder for what archives and exports hold. Its files are named by number only."""

import os
import shutil
import signal
import tempfile
import threading
import weakref
from collections.abc import Iterable
from itertools import count
from types import FrameType

from fabricwatch.errors import FabricwatchError, reason
from fabricwatch.sources.logs.files import FileReader
from fabricwatch.sources.logs.inflate import Damaged

_folders: dict[str, int] = {}  # with the process that made each, since a forked worker must not remove it


class Scratch:
    """It is removed when its last reader is dropped, when the program ends, and on SIGTERM or SIGHUP."""

    def __init__(self) -> None:
        self._folder = ""
        self._numbers = count()

    def new_path(self) -> str:
        if not self._folder:
            self._folder = tempfile.mkdtemp(prefix="fabricwatch-")
            _folders[self._folder] = os.getpid()
            weakref.finalize(self, _remove, self._folder)
            _catch_signals()
        return os.path.join(self._folder, str(next(self._numbers)))

    def keep(self, blocks: Iterable[bytes]) -> FileReader:
        """Stores the blocks and gives their reader. If they end in damage, so does that reader."""
        damage = None
        try:
            with open(path := self.new_path(), "xb") as file:
                try:
                    file.writelines(blocks)
                except Damaged as error:
                    damage = str(error)
        except OSError as error:
            raise no_room(reason(error)) from None
        reader = FileReader(path)
        reader.ends_in, reader.keeps = damage, self
        return reader


def no_room(why: str) -> FabricwatchError:
    return FabricwatchError(f"cannot unpack into the temporary folder: {why}. Set TMPDIR to one with room")


def _remove(folder: str) -> None:
    if _folders.pop(folder, None) == os.getpid():
        shutil.rmtree(folder, ignore_errors=True)


def _catch_signals() -> None:
    if threading.current_thread() is threading.main_thread():
        for number in signal.SIGTERM, signal.SIGHUP:
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, _remove_all_and_die)


def _remove_all_and_die(number: int, _frame: FrameType | None) -> None:
    for folder in list(_folders):
        _remove(folder)
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
