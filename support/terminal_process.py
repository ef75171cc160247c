"""The command in a pseudo-terminal of its own."""

import fcntl
import os
import pty
import re
import select
import struct
import subprocess
import termios

from support.planted import command_line
from support.services import wait_for

_CONTROL = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class InTerminal:
    """``planted`` is as in ``support.planted``. ``streams`` replace stdin, stdout or stderr."""

    def __init__(self, *arguments, planted=(), size=(80, 24), **streams):
        self.master, self.slave = pty.openpty()
        self.resize(*size)
        self._data = b""
        environment = {k: v for k, v in os.environ.items() if k not in ("COLUMNS", "LINES")} | {
            "TERM": "xterm"
        }
        self.process = subprocess.Popen(
            command_line(*arguments, planted=planted), env=environment, start_new_session=True,
            **dict.fromkeys(("stdin", "stdout", "stderr"), self.slave) | streams,
        )  # fmt: skip

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.master)
        os.close(self.slave)

    def resize(self, columns, lines):
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("4H", lines, columns, 0, 0))

    def output(self):
        while select.select([self.master], [], [], 0.01)[0]:
            self._data += os.read(self.master, 1 << 16)
        return self._data.decode(errors="replace")

    def finish(self):
        """The exit status."""
        wait_for(lambda: self.output() is not None and self.process.poll() is not None, "the command to end")
        return self.process.returncode

    def screen(self):
        """The latest frame of a full-screen program."""
        return _CONTROL.sub("", self.output().rpartition("\x1b[H")[2]).replace("\r", "")

    def shows(self, text):
        return wait_for(lambda: text in (screen := self.screen()) and screen, repr(text))

    def scrollback(self):
        """What is left to see, once each carriage return and erasure has had its effect."""
        lines = []
        for row in self.output().split("\n"):
            line = ""
            for part in row.split("\r"):
                text = _CONTROL.sub("", part)
                line = text if "\x1b[K" in part else text + line[len(text) :]
            lines.append(line)
        return "\n".join(lines)
