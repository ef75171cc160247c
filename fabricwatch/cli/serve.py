"""``fabricwatch run`` and ``fabricwatch rules``."""

import os
import signal
import threading
from pathlib import Path
from typing import Annotated

import typer

from fabricwatch.cli.options import Baseline, ConfigFile, Timezone, settings


def run(
    config: ConfigFile = None,
    logs: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Files to follow. Quote it; repeat for more.")
    ] = None,
    sysfs_root: Annotated[Path | None, typer.Option(metavar="DIR", help="Stands for /sys.")] = None,
    scrape: Annotated[
        list[str] | None, typer.Option(metavar="URL", help="An exporter to read counters from.")
    ] = None,
    kernel_log: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            readable=False,
            help="The kernel's log, usually /dev/kmsg, for Xids and OOM kills.",
        ),
    ] = None,
    ras: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="The job's NCCL RAS port, usually localhost:28028."),
    ] = None,
    probe: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where the probe writes its files, usually /dev/shm.")
    ] = None,
    prometheus: Annotated[
        str | None,
        typer.Option(
            metavar="URL", help="Be the fleet's watcher: judge every node from the sidecars' metrics."
        ),
    ] = None,
    alertmanager: Annotated[
        list[str] | None, typer.Option(metavar="URL", help="Where to send alerts. Repeat for each peer.")
    ] = None,
    listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="127.0.0.1:9478 by default.")
    ] = None,
    state_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where to keep state. Under ~/.local/state by default.")
    ] = None,
    events: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Append every event to this file, as JSON Lines.")
    ] = None,
    baseline: Baseline = None,
    timezone: Timezone = None,
) -> None:
    """Watch a node: follow logs, poll counters, serve metrics and send alerts."""
    # A handler that took a lock could deadlock the thread that it interrupts.
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda received, _: signals.append(received))

    import logging

    from fabricwatch.daemon.service import Service

    loaded = settings(
        config, timezone, baseline, logs=logs, sysfs_root=sysfs_root, scrape=scrape, ras=ras, alertmanager=alertmanager,
        listen=listen, state_dir=state_dir, events=events, prometheus=prometheus, kernel_log=kernel_log, probe=probe,
    )  # fmt: skip
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("fabricwatch").setLevel(logging.INFO)
    logging.raiseExceptions = False
    if loaded.run.prometheus:
        from fabricwatch.fleet.watcher import Watcher

        Watcher(loaded, loaded.run.prometheus).run(lambda: bool(signals))
    else:
        Service(loaded).run(lambda: bool(signals))
    if sum(not thread.daemon for thread in threading.enumerate()) > 1:
        os._exit(0)  # Python would wait for a library's thread, which may be stuck on a dead switch


def rules(
    config: ConfigFile = None,
    runbook: Annotated[
        str | None, typer.Option(metavar="ALERT", help="Print this alert's runbook instead.")
    ] = None,
) -> None:
    """Print the Prometheus rules, with the configured thresholds."""
    from fabricwatch.promql import rules as promql

    text = promql.runbook(runbook) if runbook else promql.render_rules(settings(config))
    print(text, end="")
