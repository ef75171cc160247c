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
    """Watch a running daemon: incidents, jobs, laggards, NIC rates and alerts. q quits."""
    from fabricwatch.top.access import client_for
    from fabricwatch.top.screen import show_live, show_once

    client = client_for(url, settings(config).run)
    if once or not sys.stdout.isatty() or os.environ.get("TERM") == "dumb":
        show_once(client)
    else:
        show_live(client)
