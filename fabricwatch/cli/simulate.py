"""``fabricwatch simulate``."""

import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from fabricwatch.errors import FabricwatchError

_LIVE_SILENCE = 20.0
_WEEK = "week"
_WEEK_USAGE = (
    "a week is written with: simulate week -o DIR [--jobs N] [--hosts N] [--gpus N] [--seed N] [--gzip]"
)


def _list() -> None:
    from fabricwatch.simulate import SCENARIOS

    for name, entry in SCENARIOS.items():
        variants = f" [{', '.join(entry.variants)}]" if len(entry.variants) > 1 else ""
        print(f"{name:22} {entry.summary}{variants}")
    print(f"{_WEEK:22} Many jobs on one cluster, with Slurm's accounting and a bad host")


def _write_week(output: Path, gzip: bool, **flags: int | None) -> None:
    from fabricwatch.simulate.week import WeekOptions, record_week

    given: dict[str, Any] = {name: value for name, value in flags.items() if value is not None}
    record_week(WeekOptions(**given)).write(output, gzip=gzip)


def simulate(
    scenario: Annotated[str, typer.Argument(help="What happens to the job; see --list.")] = "healthy",
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="DIR",
            help="Write the recording to this new or empty folder, and its label to DIR.json. "
            "Without it, the job's console goes to stdout.",
        ),
    ] = None,
    variant: Annotated[str | None, typer.Option(help="One of the scenario's variants; see --list.")] = None,
    seed: Annotated[int, typer.Option(help="The same seed gives the same recording.")] = 0,
    hosts: Annotated[
        int | None, typer.Option(help="Hosts; 4 by default. At most 1024 ranks in all. For week, 64.")
    ] = None,
    gpus: Annotated[
        int | None, typer.Option(help="GPUs per host, up to 16; 4 by default, and 8 for week.")
    ] = None,
    steps: Annotated[
        int | None, typer.Option(help="Training steps. Ranks x steps is at most 100,000.")
    ] = None,
    step_seconds: Annotated[
        float | None, typer.Option(help="A healthy step, 0.05 to 60; 1 by default.")
    ] = None,
    jobs: Annotated[int | None, typer.Option(help="For week: its jobs; 400 by default.")] = None,
    random: Annotated[
        bool, typer.Option("--random", help="Draw the size, layout, NCCL version and sources from the seed.")
    ] = False,
    gzip: Annotated[bool, typer.Option("--gzip", help="Compress the files.")] = False,
    live: Annotated[bool, typer.Option("--live", help="Play in real time, with current stamps.")] = False,
    list_: Annotated[bool, typer.Option("--list", help="List the scenarios and their variants.")] = False,
) -> None:
    """Write a labelled recording of a simulated training job, or play one live.

    The label says what the files prove. If it names a timezone, read the recording with that --timezone. With
    --live, a hang stays silent for 20 s or five steps, and then the command ends.

    The scenario week writes USER/slurm-ID.out for each job, and sacct.txt, for fabricwatch review. Its label
    lists the hosts with proved faults, of which a seed may have none, the host that fails its jobs without
    proof, and the crash loops.
    """
    from fabricwatch import simulate as simulator

    if list_:
        _list()
        return
    if scenario == _WEEK or jobs is not None:
        if scenario != _WEEK or output is None or any((variant, steps, step_seconds, random, live)):
            raise FabricwatchError(_WEEK_USAGE)
        _write_week(output, gzip, seed=seed, jobs=jobs, hosts=hosts, gpus=gpus)
        return
    if gzip and (live or output is None):
        raise FabricwatchError("--gzip needs --output, and cannot be used with --live")

    if random:
        options = simulator.Options.random(seed, hosts=hosts, gpus=gpus)
    else:
        options = simulator.Options(
            seed=seed, hosts=4 if hosts is None else hosts, gpus=4 if gpus is None else gpus
        )
    options = replace(
        options,
        variant=variant or options.variant,
        steps=steps,
        step_seconds=options.step_seconds if step_seconds is None else step_seconds,
    )
    if live:
        silence = max(_LIVE_SILENCE, 5 * options.step_seconds)
        options = replace(options, start=time.time(), clock_skew=0, zoneless=False)
        # A scenario that cannot do without the watchdog gets it when the silence ends.
        options = replace(options, silence=silence, timeout=silence, watchdog=False, dumps=None)
    elif output is None:
        # A bare stream has no label to name its zone, and no counters to show that time goes on.
        options = replace(options, zoneless=False, watchdog=True)
    recording = simulator.simulate(scenario, options)

    if output is not None:
        if live:
            recording.play(output)
        else:
            recording.write(output, gzip=gzip)
        return
    if not simulator.SCENARIOS[recording.label["kind"]].on_console:
        print(f"{scenario} shows in timing records and counters, which only --output writes", file=sys.stderr)
    for text in recording.play_console() if live else [recording.console()]:
        sys.stdout.write(text)
        sys.stdout.flush()
