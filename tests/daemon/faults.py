"""Faults and stand-ins to plant in the daemon's process. One that takes a flag lasts while that file exists."""

import errno
import os
import resource
import sys
import time
from unittest.mock import patch

from fabricwatch.errors import FabricwatchError
from fabricwatch.events import Buffer, Gpu


def _replace(owner, name, stand_in):
    patch.object(owner, name, stand_in).start()


def _exists(flag):
    return os.access(flag, os.F_OK)


def hung_mount(folder, flag):
    """Makes the folder a file system of its own, whose calls block like those to a hard mount without a server."""

    def blocking(call):
        def blocked(path, *arguments, **options):
            while str(path).startswith(str(folder)) and _exists(flag):
                time.sleep(0.02)
            return call(path, *arguments, **options)

        return blocked

    for name in ("stat", "open", "scandir"):
        _replace(os, name, blocking(getattr(os, name)))

    from fabricwatch.daemon import mounts

    _replace(mounts, "device_of", blocking(lambda path: int(path.is_relative_to(folder))))


def stale_handles(flag):
    real = os.pread

    def pread(*arguments):
        if _exists(flag):
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        return real(*arguments)

    _replace(os, "pread", pread)


def no_inotify():
    from watchdog.observers.api import BaseObserver

    def refuse(*_, **__):
        raise OSError(errno.ENOSPC, "inotify watch limit reached")

    _replace(BaseObserver, "schedule", refuse)


def slow_reader():
    """Has each log read at 80 KB a second at most."""
    from fabricwatch.daemon.logs import LogWorker
    from fabricwatch.sources.logs import tail

    _replace(tail, "FILE_BUDGET", 4096)
    _replace(LogWorker, "pause", lambda *_: 0.05)


def stepped_clock(delta, flag):
    real = time.time
    _replace(time, "time", lambda: real() + (delta if _exists(flag) else 0))


def full_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))


def as_nobody():
    """The interpreter may lie where only root can read, so root is given up once everything is imported."""
    from fabricwatch.daemon.service import Service

    real = Service.run

    def run(*arguments):
        if not os.geteuid():
            os.setuid(65534)
        real(*arguments)

    _replace(Service, "run", run)


def exits(*_, **__):
    sys.exit()


def raises(*_, **__):
    raise ZeroDivisionError


def hangs(*_, **__):
    time.sleep(600)


def bug(owner, method, behaviour):
    """Has a class's method do one of ``exits``, ``raises`` and ``hangs``."""
    _replace(owner, method, behaviour)


class Switch:
    """A channel to a switch that behaves as it is named: mute, down, or with 100 of 3,000 queues full."""

    blind_spots = ("switch leaf does not give /lldp",)

    def __init__(self, switch, tables, problem):
        self.target = switch.name

    def poll(self, now):
        if self.target == "mute":
            hangs()
        if self.target == "down":
            raise FabricwatchError("refused")
        return [
            Buffer(now, None, "s", 0, "queue_peak_bytes", 9 << 20 if n < 100 else 1, "leaf", f"E{n}", "3")
            for n in range(3000)
        ]

    def close(self):
        pass


class Receiver:
    """An OTLP receiver with one sender that talks and one that has gone."""

    def __init__(self, *_):
        pass

    def poll(self, now):
        return []

    def last_heard(self):
        return {"talks": time.time(), "gone": time.time() - 1000}

    def close(self):
        pass


class Gpus:
    def __init__(self, host):
        self.host = host

    def poll(self, now):
        return [Gpu(now, self.host, "nvml", 0, n, utilisation=1, throttled=["power_cap"]) for n in range(8)]

    def close(self):
        pass


def fake_devices():
    """Puts the stand-ins above in place of every switch, OTLP sender and GPU, and has ethtool give each counter."""
    from fabricwatch.daemon import channels
    from fabricwatch.sources.node import sysfs

    others = {"switch.otlp": Receiver, "node.nvml": Gpus}
    _replace(channels, "_source", lambda module, name: others.get(module, Switch))
    _replace(sysfs, "Ethtool", lambda root, names: lambda netdev: dict.fromkeys(names, 10**9))
