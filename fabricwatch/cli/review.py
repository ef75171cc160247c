"""``fabricwatch review``."""

import gc
import os
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fabricwatch.cli.analyse import print_json
from fabricwatch.cli.exits import complain
from fabricwatch.cli.options import ConfigFile, Timezone, settings
from fabricwatch.errors import FabricwatchError

if TYPE_CHECKING:
    from fabricwatch.review.reading import Runner

MAX_WORKERS = 1024


def _runner(stack: ExitStack, workers: int | None, dask: str | None) -> "Runner":
    if dask is not None:
        from fabricwatch.review.cluster import connected, on_cluster

        return partial(on_cluster, stack.enter_context(connected(dask)))
    from fabricwatch.review.cores import on_cores
    from fabricwatch.review.reading import one_by_one

    # Only on Linux is a fork safe.
    return (
        partial(on_cores, workers or len(os.sched_getaffinity(0))) if sys.platform == "linux" else one_by_one
    )


def review(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[PATH...]", readable=False, help="Folders, files or archives with jobs' output."
        ),
    ] = None,
    sacct: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE",
            readable=False,
            help="The output of sacct --parsable2, if it is not in a PATH.",
        ),
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print the review's document.")] = False,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE.html", readable=False, help="Also write the page."),
    ] = None,
    workers: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, max=MAX_WORKERS, help="Processes; one for each core by default."),
    ] = None,
    dask: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Read on the Dask cluster with this scheduler.")
    ] = None,
    timezone: Timezone = None,
    config: ConfigFile = None,
) -> int:
    """Review many jobs: goodput, lost GPU-hours by cause, and suspect hosts. Exits 3 if there is no job.

    A damaged file costs only its own job, and is listed as skipped. The export needs a header with JobID or
    JobIDRaw, and State. It may be compressed, or saved again as CSV, and its times are read in --timezone.

    Counters or kernel logs that lie beside many jobs are about them all, so those jobs are read on one core. A
    Dask cluster needs the same release of fabricwatch, and the logs under the same path. Its TLS is set in
    Dask's own configuration.
    """
    from fabricwatch.review import reading
    from fabricwatch.sinks.atomic import check_output, write_atomically

    paths, sacct = paths or [], sacct or []
    if not paths and not sacct:
        raise FabricwatchError("give a folder with jobs' output, or --sacct")
    if workers and dask is not None:
        raise FabricwatchError("give --workers or --dask, not both")
    loaded = settings(config, timezone)
    if output:
        check_output(output, [*paths, *sacct, config])
    # Events hold no cycles, so frequent collections would find nothing.
    gc.set_threshold(100_000, 50, 100)
    with ExitStack() as stack:
        found = reading.review(paths, sacct, loaded, _runner(stack, workers, dask))
    if not found.jobs:
        for why in found.skipped[:1]:
            complain(f"skipped {why}")
        complain("no job was recognised: expected NCCL output, trainers' logs or an sacct export")
    elif output:
        from fabricwatch.review.page import as_html

        write_atomically(output, as_html(found, loaded.zone).encode())
    if json:
        print_json(found)
    elif found.jobs:
        from fabricwatch.review.tables import as_text

        sys.stdout.write(as_text(found, loaded.zone))
    return 0 if found.jobs else 3
