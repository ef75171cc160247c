"""Polls the daemon and draws, once or until told to stop."""

import os
import select
import signal
import sys
import termios
import threading
import time
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rich.console import Console
from rich.live import Live

from fabricwatch.errors import FabricwatchError
from fabricwatch.top.client import Client
from fabricwatch.top.frame import frame
from fabricwatch.top.watch import Watch

POLL = 2.0  # a whole number of the daemon's usual counter intervals
REDRAW = 0.25


def show_once(client: Client) -> None:
    watch = Watch()
    try:
        watch.saw(first := client.read())
        if first.figures.nics:
            time.sleep(max(0, first.at + POLL - time.monotonic()))
            watch.saw(client.read())
    except FabricwatchError as error:
        raise FabricwatchError(f"cannot read the daemon at {client.url}: {error}") from None
    if sys.stdout.isatty():
        console = Console()
        size = console.width, max(1, console.height - 1)  # a line is left for the prompt
        console.print(frame(client.url, watch.picture, time.monotonic(), size), soft_wrap=True)
    else:
        print(frame(client.url, watch.picture, time.monotonic()).plain)


def _poll(client: Client, watch: Watch) -> None:
    while True:
        began = time.monotonic()
        try:
            watch.saw(client.read())
        except FabricwatchError as error:
            watch.failed(str(error), began)
        # A slow daemon is asked less often: each answer holds up its main loop.
        time.sleep(POLL - (time.monotonic() - began) % POLL)


@contextmanager
def _keyboard() -> Iterator[list[int]]:
    """The descriptor that gives single keys, if there is one."""
    if not (sys.stdin and sys.stdin.isatty()):
        yield []
        return
    descriptor = sys.stdin.fileno()
    before = termios.tcgetattr(descriptor)
    tty.setcbreak(descriptor)
    # A shell puts its own mode back while the command is suspended.
    signal.signal(signal.SIGCONT, lambda *_: tty.setcbreak(descriptor))
    try:
        yield [descriptor]
    finally:
        signal.signal(signal.SIGCONT, signal.SIG_DFL)
        with suppress(termios.error):
            termios.tcsetattr(descriptor, termios.TCSAFLUSH, before)


def show_live(client: Client) -> None:
    watch, console, stop = Watch(), Console(), []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _: stop.append(received))
    poller = threading.Thread(target=_poll, args=(client, watch), name="top-poll", daemon=True)
    poller.start()
    drawn = None
    with (
        _keyboard() as keys,
        Live(console=console, screen=True, auto_refresh=False, redirect_stderr=False) as live,
    ):
        while not stop and poller.is_alive():
            size = console.size
            text = frame(client.url, watch.picture, time.monotonic(), size)
            if (text, size) != drawn:
                live.update(text, refresh=True)
                drawn = text, size
            if select.select(keys, [], [], REDRAW)[0] and os.read(keys[0], 1) in (b"q", b"Q", b""):
                return
    if not stop:
        raise FabricwatchError("internal error while reading the daemon")
