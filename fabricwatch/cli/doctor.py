"""``fabricwatch doctor``."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from fabricwatch.cli.options import ConfigFile, settings


def doctor(
    logs: Annotated[
        list[str] | None,
        typer.Argument(metavar="[LOG...]", help="A job's files, folders or globs. run.logs by default."),
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
    sysfs_root: Annotated[Path | None, typer.Option(metavar="DIR", help="Stands for /sys.")] = None,
    config: ConfigFile = None,
    ras: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Ask a job's NCCL RAS port for one report.")
    ] = None,
    nccl_version: Annotated[
        str | None, typer.Option(metavar="X", help="By default from the logs, or from what is installed.")
    ] = None,
) -> None:
    """Show what this node lets fabricwatch see, what is blind, and the settings to add.

    Run it where the daemon will run, as its user, and if you can with the job's environment. It reads
    /etc/fabricwatch/fabricwatch.toml by default, and the starts of the newest 64 logs. It changes nothing, and
    exits 0 however much is blind.

    The end of its output can be pasted into a shell. A job in a container may run another NCCL than the disk
    shows, so its log is the better source of the version.
    """
    from fabricwatch.doctor.examine import examine
    from fabricwatch.doctor.folders import SITE_SETTINGS

    # The advice must fit the daemon that this node runs.
    if not (config or os.environ.get("FABRICWATCH_CONFIG")) and os.access(SITE_SETTINGS, os.R_OK):
        config = SITE_SETTINGS
    findings = examine(settings(config, sysfs_root=sysfs_root, ras=ras), logs or [], nccl_version, os.environ)
    if json:
        from json import dumps

        from msgspec import to_builtins

        print(dumps(to_builtins(findings), indent=1))
        return
    from rich.console import Console

    from fabricwatch.doctor.show import lines

    console = Console(soft_wrap=True)
    with console.capture() as capture:
        for line in lines(findings):
            console.print(line)
    sys.stdout.write(capture.get())
