"""Options that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from fabricwatch.config import Config

Paths = Annotated[
    list[Path] | None,
    typer.Argument(
        metavar="[PATH... | -]",
        readable=False,
        help="Files, folders or archives, plain or compressed. Standard input by default.",
    ),
]
ConfigFile = Annotated[
    Path | None, typer.Option("--config", metavar="FILE", readable=False, help="Settings, as TOML.")
]
Timezone = Annotated[
    str | None,
    typer.Option(
        metavar="ZONE", help="The zone of stamps that name none: local (default), UTC, Europe/Paris..."
    ),
]
SidecarUrl = Annotated[
    str | None,
    typer.Argument(metavar="[URL]", help="The daemon. By default run.listen: http://127.0.0.1:9478."),
]
Prometheus = Annotated[
    str | None, typer.Option(metavar="URL", help="Judge the whole fleet from its sidecars' metrics.")
]
Since = Annotated[
    str | None, typer.Option(metavar="TIME", help="With --prometheus: from 2026-03-05T14:30, or 6h ago.")
]
Until = Annotated[
    str | None, typer.Option(metavar="TIME", help="With --prometheus: up to then. Now by default.")
]
Baseline = Annotated[
    Path | None,
    typer.Option(
        "--baseline", metavar="FILE", readable=False, help="Judge transfer times against this archive."
    ),
]


def settings(
    path: Path | None, timezone: str | None = None, baseline: Path | None = None, **run: Any
) -> "Config":
    from fabricwatch.config import load_config

    flags: dict[str, Any] = {"timezone": timezone} if timezone is not None else {}
    flags |= {"baseline": {"archive": baseline}} if baseline else {}
    given = {name: value for name, value in run.items() if value not in (None, [])}
    return load_config(path, flags | ({"run": given} if given else {}))
