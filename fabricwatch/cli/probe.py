"""``fabricwatch probe``."""

import os
import shlex

import typer

from fabricwatch.cli.exits import complain, until_output_closes

probe = typer.Typer(
    name="probe",
    help="Build and load the NCCL plugin that gives timings and live positions.",
    rich_markup_mode=None,
)


@probe.command()
@until_output_closes()
def path() -> None:
    """Print the plugin's path. It is built on first use, which needs a C compiler."""
    from fabricwatch.probe.build import library

    print(library())


@probe.command()
@until_output_closes()
def env() -> None:
    """Print the variables that load the plugin. Put eval "$(fabricwatch probe env)" before the launcher."""
    from fabricwatch.probe.build import DEFAULT_FOLDER, library

    plugin, folder = (
        str(library()),
        os.path.abspath(os.environ.get("FABRICWATCH_PROBE_DIR") or DEFAULT_FOLDER),
    )
    if (other := os.environ.get("NCCL_PROFILER_PLUGIN")) and other != plugin:
        complain(f"the probe takes the place of NCCL_PROFILER_PLUGIN={other}")
    if not os.path.isdir(folder):
        complain(f"{folder} is not a folder here, and the probe stays off on every node that lacks it")
    print(f"export NCCL_PROFILER_PLUGIN={shlex.quote(plugin)}")
    print(f"export FABRICWATCH_PROBE_DIR={shlex.quote(folder)}")
