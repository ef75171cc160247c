"""Real programs on loopback, for tests."""

import shutil
import socket
import time

import pytest

# Seconds that a test waits for anything. It only bounds a failure, so it is long enough for a loaded machine.
DEADLINE = 300


def program(name):
    """The path of an installed program. Skips the test without it."""
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def wait_for(check, what, seconds=DEADLINE):
    """Polls until check() is true and returns its value."""
    began = time.monotonic()
    while (waited := time.monotonic() - began) < seconds:
        try:
            if value := check():
                return value
        except OSError:
            pass
        time.sleep(min(0.02 + waited / 10, 0.2))
    pytest.fail(f"gave up waiting for {what}")
