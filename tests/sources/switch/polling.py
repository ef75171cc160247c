"""Polls a switch's channel as the daemon does, until something happens."""

import time

from fabricwatch.errors import FabricwatchError
from support.services import wait_for
from tests.parsing.switch.switch_text import brief


def until_seen(channel, *wanted):
    events = []

    def seen():
        try:
            events.extend(channel.poll(time.time()))
        except FabricwatchError:
            return False
        return set(wanted) <= set(brief(events))

    wait_for(seen, wanted)
    return events


def until_error(channel, words=""):
    def error():
        try:
            channel.poll(time.time())
        except FabricwatchError as error:
            return words in str(error) and str(error)
        return None

    return wait_for(error, f"an error that says {words!r}")
