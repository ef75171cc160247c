"""``fabricwatch top``."""

import os
import sys
from typing import Annotated

import typer

from fabricwatch.cli.options import ConfigFile, SidecarUrl, settings


def top(
    url: SidecarUrl = None,
    once: Annotated[
        bool, typer.Option("--once", help="Print one frame, as when output is no terminal.")
    ] = False,
    config: ConfigFile = None,
) -> None:
    """Watch a running daemon: incidents, jobs, laggards, NIC rates and alerts. q quits.

    It reads the daemon every 2 s, with the token and certificates in the daemon's own settings. It exits 0
    whatever it shows, or 2 if the daemon cannot be read.

    A laggard is a rank that others wait for, and is no accusation. NIC rates cover the last 10 s: paused is the
    share of the time that the switch paused the NIC, pausing is the reverse, and marked is the share of
    received packets with an ECN mark. A dash is unknown. Switch ports appear only through their alerts.
    """
    from fabricwatch.top.access import client_for
    from fabricwatch.top.screen import show_live, show_once

    client = client_for(url, settings(config).run)
    if once or not sys.stdout.isatty() or os.environ.get("TERM") == "dumb":
        show_once(client)
    else:
        show_live(client)
