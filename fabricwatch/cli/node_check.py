"""``fabricwatch node-check``."""

import time
from typing import Annotated

import typer

from fabricwatch.cli.exits import until_output_closes
from fabricwatch.cli.options import ConfigFile, SidecarUrl, settings
from fabricwatch.errors import FabricwatchError, reason

UNKNOWN = 3


def node_check(
    url: SidecarUrl = None,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", min=0.1, max=600, help="For each of two requests.")
    ] = 4,
    config: ConfigFile = None,
) -> int:
    """Ask this node's sidecar for a proved fault of the node. Exits 0 with none, 1 with one, 3 if unknown.

    FAULT means that an open incident with the action drain names this node, or that one of its ports in use is
    down. A job's own error, a straggler and another node's fault never fail it.

    UNKNOWN means that the sidecar does not answer, is stuck, cannot read one of the node's sources, or sees no
    NIC and no running job. So does a fatal Xid that no job has failed of, since that line may be older than a
    repair.
    """
    try:
        from fabricwatch.node_check import Finding, Health, check
        from fabricwatch.parsing.tables import Tables
        from fabricwatch.top.access import client_for

        loaded = settings(config)
        client, signatures = client_for(url, loaded.run), Tables(loaded.parser_dirs).signature
        try:
            finding = check(client.read(timeout), signatures, time.time())
        except FabricwatchError as error:
            finding = Finding(Health.UNKNOWN, f"no answer from the sidecar: {error}")
    except FabricwatchError:
        raise
    except Exception as error:
        # Python exits 1 on an uncaught exception, which would drain the node.
        print(f"UNKNOWN: the check itself failed: {reason(error)!a}")
        return UNKNOWN
    with until_output_closes(finding.health):
        print(finding)
    return finding.health
