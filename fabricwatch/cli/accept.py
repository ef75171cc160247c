"""``fabricwatch accept``."""

import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from fabricwatch.cli.exits import complain, until_output_closes
from fabricwatch.cli.options import ConfigFile
from fabricwatch.errors import FabricwatchError

STATUS = {"pass": 0, "fail": 1, "not_judged": 3}


def _option(text: str, metavar: str | None = None, **more: Any) -> Any:
    return typer.Option(help=text, metavar=metavar, **more)


def accept(
    # Strings, since Path would tidy the words of a command.
    inputs: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[PATH... | -]", help="nccl-tests output, and ports' counters. Standard input by default."
        ),
    ] = None,
    nics: Annotated[int | None, _option("The NICs that a sweep uses on each node.", "N")] = None,
    line_rate: Annotated[float | None, _option("The speed of one NIC, such as 400.", "Gb/s")] = None,
    min_bus_bandwidth: Annotated[
        float | None, _option("The least at a sweep's largest size.", "GB/s")
    ] = None,
    collective: Annotated[
        list[str] | None,
        _option("Judge only this one's bandwidth, such as all_reduce. May be repeated.", "NAME"),
    ] = None,
    ring: Annotated[bool, typer.Option("--ring", help="The sweeps ran with NCCL_ALGO=Ring.")] = False,
    nodes: Annotated[int | None, _option("The nodes that each sweep must span.", "N")] = None,
    gpus_per_node: Annotated[int | None, _option("The ranks that each node must have.", "N")] = None,
    transport: Annotated[str | None, _option("What the log must show: IB, RoCE, efa, TCP...", "NAME")] = None,
    gpudirect: Annotated[
        bool | None, _option("Require the log to show GPUDirect RDMA, or allow it off.")
    ] = None,
    hosts: Annotated[
        str | None, _option("The nodes that must be tested, such as gpu[01-32].", "LIST")
    ] = None,
    plan: Annotated[bool, typer.Option("--plan", help="Only print the rounds of pairs for --hosts.")] = False,
    launch: Annotated[
        bool, typer.Option("--launch", help="Run the command after -- on pairs, with {hosts} filled in.")
    ] = False,
    logs: Annotated[Path | None, _option("With --launch: the folder for each pair's output.", "DIR")] = None,
    rounds: Annotated[int, _option("The rounds before suspects are retested.", "N", min=1)] = 2,
    all_pairs: Annotated[
        bool, typer.Option("--all-pairs", help="As many rounds as every pair takes.")
    ] = False,
    at_once: Annotated[int, _option("The most pairs that run at the same time.", "N", min=1)] = 64,
    timeout: Annotated[int, _option("For one pair's command.", "SECONDS", min=1, max=604_800)] = 900,
    json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
    config: ConfigFile = None,
) -> int:
    """Judge nccl-tests sweeps against a specification. Exits 0 on a pass, 1 on a failure, 3 if not judged.

    --launch runs the words after --, without a shell, on pairs of nodes. {hosts} becomes a list such as
    gpu001,gpu064. For mpirun, write -H {first}:8,{second}:8. Give the names that the nodes print as their own.
    The timeout includes any wait in Slurm's queue, so use idle nodes or an allocation.
    """
    from fabricwatch.accept.judge import judge_files
    from fabricwatch.accept.launching import Launcher
    from fabricwatch.accept.rounds import planned
    from fabricwatch.accept.specification import specification
    from fabricwatch.accept.tables import as_text
    from fabricwatch.cli.analyse import print_json
    from fabricwatch.cli.baseline import paths_of
    from fabricwatch.config import load_config

    flags = {
        "nics": nics, "line_rate": line_rate, "min_bus_bandwidth": min_bus_bandwidth,
        "collectives": collective or None, "ring": ring or None, "nodes": nodes, "gpus_per_node": gpus_per_node,
        "transport": transport, "gpudirect": gpudirect, "hosts": hosts,
    }  # fmt: skip
    loaded = load_config(config, {"acceptance": {k: v for k, v in flags.items() if v is not None}})
    spec, limit = specification(loaded.acceptance, loaded.baseline.tolerance), None if all_pairs else rounds
    if (plan or launch) and len(spec.hosts) < 2:
        raise FabricwatchError("--plan and --launch need --hosts, with two nodes or more")
    if plan:
        for number, pairs in enumerate(planned(spec.hosts, limit), 1):
            sys.stdout.write("".join(f"{number} {first},{second}\n" for first, second in pairs))
        return 0
    if launch != (logs is not None):
        raise FabricwatchError("--launch and --logs DIR go together")
    if logs is None:
        result = judge_files(paths_of(inputs or []), loaded, spec)
    else:
        # The sweeps run in sessions of their own, and would outlive this one.
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, signal.default_int_handler)
        launcher = Launcher(inputs or [], logs, at_once, timeout, complain)
        result = launcher.test(spec.hosts, limit, lambda: judge_files([logs], loaded, spec))
    with until_output_closes(STATUS[result.verdict]):
        if json:
            print_json(result)
        else:
            sys.stdout.write(as_text(result))
    return STATUS[result.verdict]
