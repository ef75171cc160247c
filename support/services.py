"""Real programs on loopback, for tests."""

import shutil
import socket
import time

import pytest


def program(name):
    """The path of an installed program. Skips the test without it."""
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def wait_for(check, what, seconds=60):
    """Polls until check() is true and returns its value. The deadline only bounds a failure."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        try:
            if value := check():
                return value
        except OSError:
            pass
        time.sleep(0.05)
    pytest.fail(f"gave up waiting for {what}")
